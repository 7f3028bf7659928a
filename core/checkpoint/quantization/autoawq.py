"""AutoAWQ's GEMM layout: transposed, with eight outputs to a word in an order of its own."""

import re

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Stored
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.readers import QuantizationReader, method_of
from core.checkpoint.quantization.scheme import Quantization, Scheme
from core.checkpoint.repository import Repository
from core.formats import nibbles


def _recognizes(settings: Config) -> bool:
    """Recognize the early releases of AutoAWQ, which wrote no `quant_method`."""
    return not method_of(settings) and "w_bit" in settings


def _read(settings: Config, repository: Repository) -> Quantization:
    _refuse_other_layouts(settings)
    key = settings.spelling("group_size", "q_group_size")
    group = None if settings.values.get(key) == -1 else settings.count(key, 128)
    # AutoAWQ matches an entry as a substring of a module's name. So do we, unless the entry could
    # name a router, or has a number: `layers.1` must not match `layers.11`.
    listed = settings.items("modules_to_not_convert", str)
    pieces = [f"*{entry}*" for entry in listed if re.fullmatch(r"[a-z_.]+(?<!gate)", entry)]
    head = [] if settings.flag("lm_head", False) else ["lm_head"]  # Only GPTQModel sets this.
    return Quantization(
        default=attrs.evolve(scheme(settings, group), source=settings.cite("quant_method", key)),
        ignored=Modules([*listed, *pieces, *head], settings),
    )


def scheme(settings: Config, group: int | None) -> Scheme:
    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        if outputs % 8:
            raise settings.refusal(f"AWQ packs eight outputs to a word, and {module} has {outputs}")
        groups, words = inputs // (group or inputs), outputs // 8
        return {
            "codes": Stored(f"{module}.qweight", (inputs, words), torch.int32, _codes),
            "scales": Stored(f"{module}.scales", (groups, outputs), convert=_scales),
            "zeros": Stored(f"{module}.qzeros", (groups, words), torch.int32, _zeros),
        }

    # The layout always has zero points. With `zero_point` false, AutoRound fills them with 8.
    return Scheme(
        format="int4",
        group_size=group,
        zero_points=True,
        spell=spell,
        outputs_per_word=8,
        inputs_per_word=2,
    )


def _refuse_other_layouts(settings: Config) -> None:
    for key in ("version", "format", "checkpoint_format"):  # a file may have all three
        if (layout := settings.text(key, "gemm")).lower() != "gemm":
            raise settings.refusal(f"the AWQ {key} {layout!r} is not supported; gemm is")
    if settings.text("backend", "") == "llm-awq":
        raise settings.refusal("the AWQ backend 'llm-awq' is not supported; AutoAWQ's gemm is")
    if (bits := settings.count(settings.spelling("bits", "w_bit"), 4)) != 4:
        raise settings.refusal(f"AWQ with {bits} bits is not supported; 4 bits are")
    if settings.section("dynamic").values:
        raise settings.refusal("AWQ with settings for each module (dynamic) is not supported")


def _scales(scales: Tensor) -> Tensor:
    return scales.mT


def _zeros(words: Tensor) -> Tensor:
    return _by_output(nibbles(words.view(torch.uint8)))


def _codes(words: Tensor) -> Tensor:
    """Inputs are paired before the transpose, so that no nibble ever takes a whole byte."""
    even, odd = torch.unflatten(words.view(torch.uint8), 1, (-1, 2)).unbind(2)
    pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=-1)
    return _by_output(pairs.flatten(2))


def _by_output(values: Tensor) -> Tensor:
    """[parts, n, outputs] as a view [parts, words, 4, 2, n]. A word holds 0 2 4 6 1 3 5 7."""
    return torch.unflatten(values, 2, (-1, 2, 4)).permute(0, 2, 4, 3, 1)


READER = QuantizationReader(name="awq", read=_read, recognizes=_recognizes)
