"""GPTQ, as AutoGPTQ and GPTQModel write it: transposed, with eight inputs to a word."""

import functools
import re
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Rule, Stored
from core.checkpoint.quantization import groups
from core.checkpoint.quantization.names import Modules, tensor_names
from core.checkpoint.quantization.readers import QuantizationReader, method_of
from core.checkpoint.quantization.scheme import Quantization, Scheme, Unsupported, if_supported
from core.checkpoint.repository import Repository
from core.formats import nibbles
from core.formats.act_order import ACT_ORDER

AT_WRITERS_CHOICE = re.compile(
    r"embed_tokens|.*\.(gate|router|router\.(layer|proj)|shared_expert_gate|in_proj_(a|b|ba))"
)
"""Routers and the like. Some writers quantize them, and none says so in the config."""

_NO_BIAS = Rule(lambda bias: bias == 0, "is not zero, but the config gives that layer no bias")


def _recognizes(settings: Config) -> bool:
    """Recognize AutoGPTQ's quantize_config.json, which long had no `quant_method`."""
    return not method_of(settings) and any(
        key in settings for key in ("desc_act", "damp_percent", "sym")
    )


def _read(settings: Config, repository: Repository) -> Quantization:
    for section in (settings, settings.section("meta")):
        for key in ("is_marlin_format", "rotation", "adapter"):
            if section.values.get(key):
                raise section.refusal(f"GPTQ with {section.quote(key)} is not supported")
    default, dynamic = _scheme(settings), settings.section("dynamic")
    overrides: list[tuple[Modules, Scheme | Unsupported]] = []
    exclusions = []
    for key in dynamic.values:
        modules = Modules([f"re:{key[2:] if key[:2] in ('+:', '-:') else key}"], dynamic)
        if key.startswith("-:"):
            exclusions.append((modules, len(overrides)))
        else:
            overrides.append((modules, if_supported(_scheme, settings.under(dynamic.section(key)))))
    # GPTQ's own tools ignore this list, so it may name a module that they quantized.
    unconverted = Modules(settings.items("modules_to_not_convert", str), settings)
    has_head = settings.flag("lm_head", False)
    is_listed, is_packed = listed_modules(settings), packed_modules(repository)

    def is_quantized(module: str) -> bool:
        for modules, earlier in exclusions:
            if modules.closeness(module):
                # GPTQModel puts exclusions first, and other tools take the first match.
                is_disputed = any(other.closeness(module) for other, _ in overrides[:earlier])
                return is_disputed and is_packed(module)
        if module == "lm_head":
            return has_head
        is_open = AT_WRITERS_CHOICE.fullmatch(module) or unconverted.closeness(module)
        return is_listed(module) and (not is_open or is_packed(module))

    return Quantization(default=default, targets=tuple(overrides), is_quantized=is_quantized)


def listed_modules(settings: Config) -> Callable[[str], bool]:
    """Whether `modules_in_block_to_quantize` names a module. Without that list, any is named."""
    listed = settings.flattened("modules_in_block_to_quantize")
    modules = Modules(listed, settings)
    return lambda module: not listed or modules.closeness(module) > 0


def packed_modules(repository: Repository) -> Callable[[str], bool]:
    """Whether a module is known to be stored in words."""
    names = functools.cache(lambda: tensor_names(repository))
    return lambda module: f"{module}.qweight" in names()


def _scheme(settings: Config) -> Scheme:
    key = settings.spelling("checkpoint_format", "format")
    settings.choice("pack_dtype", "int32", "torch.int32")
    is_static = any(s.flag("static_groups", False) for s in (settings, settings.section("meta")))
    found = scheme(
        settings,
        zero_offset=int(settings.choice(key, "gptq", "gptq_v2") == "gptq"),
        act_order=settings.flag("desc_act", False) and not is_static,
    )
    source = settings.cite("quant_method", key, "bits", "group_size", "sym", "desc_act")
    return attrs.evolve(found, source=source)


def group_of(settings: Config) -> int | None:
    """The size of a group of 4-bit weights, or None for a whole row."""
    if (bits := settings.count("bits")) != 4:
        raise settings.refusal(f"weights of {bits} bits are not supported; those of 4 bits are")
    return None if settings.values.get("group_size") == -1 else settings.count("group_size")


def scheme(settings: Config, zero_offset: int, act_order: bool = False) -> Scheme:
    """The scheme of GPTQ's packing, whose zero points are stored less `zero_offset`."""
    group, is_symmetric = group_of(settings), settings.flag("sym", True)
    is_scattered = act_order and group is not None

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        if inputs % 8 or outputs % 8:
            shape = f"{outputs} x {inputs}"
            raise settings.refusal(f"GPTQ packs eight values to a word, and {module} is {shape}")
        count, convert = inputs // (group or inputs), _zeros(zero_offset)
        return {
            "codes": Stored(f"{module}.qweight", (inputs // 8, outputs), torch.int32, _codes),
            "scales": Stored(f"{module}.scales", (count, outputs), convert=_scales),
            "zeros": Stored(f"{module}.qzeros", (count, outputs // 8), torch.int32, convert),
            "g_idx": groups.scattered(f"{module}.g_idx", inputs, group or inputs),
        }

    def implied(module: str, outputs: int, inputs: int) -> list[Stored]:
        found = [Stored(f"{module}.bias", (outputs,), rule=_NO_BIAS)]  # AutoGPTQ stored one always.
        if is_symmetric:
            zeros = spell(module, outputs, inputs)["zeros"]
            found.append(attrs.evolve(zeros, rule=groups.all_eight(zero_offset, "sym")))
        if not is_scattered:
            found.append(groups.consecutive(f"{module}.g_idx", inputs, group, "desc_act"))
        return found

    return Scheme(
        format=ACT_ORDER.name if is_scattered else "int4",
        group_size=group,
        zero_points=not is_symmetric,
        spell=spell,
        implied=implied,
        outputs_per_word=8,
        inputs_per_word=8,
    )


def _codes(words: Tensor) -> Tensor:
    """A word's bytes are in the record's order already."""
    return torch.unflatten(words.view(torch.uint8), 2, (-1, 4)).transpose(1, 2)


def _scales(scales: Tensor) -> Tensor:
    return scales.mT


@functools.cache
def _zeros(offset: int) -> Callable[[Tensor], Tensor]:
    """The offset was taken from whole words, so a zero point of 0 borrowed from its neighbour."""
    return lambda words: nibbles((words + offset * 0x11111111).view(torch.uint8)).mT


READER = QuantizationReader(name="gptq", read=_read, recognizes=_recognizes)
