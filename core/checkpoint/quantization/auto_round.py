"""Intel's AutoRound: int4 in GPTQ's packing or in AWQ's, with overrides for single modules."""

import re
from collections import defaultdict

import attrs

from core.checkpoint.config import Config
from core.checkpoint.quantization import autoawq, gptq
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.readers import QuantizationReader, method_of
from core.checkpoint.quantization.scheme import (
    DENSE,
    Quantization,
    Scheme,
    Unsupported,
    if_supported,
)
from core.checkpoint.repository import Repository

_ZERO_OFFSETS = {
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
    "auto_round": 0,
    "auto_round:gptqmodel": 0,
}
"""The packings that are GPTQ's, and what each takes from a zero point."""

_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_OLD_BLOCKS_KEY = "to_quant_block_names"


def _recognizes(settings: Config) -> bool:
    return method_of(settings) in ("auto_round", "intel/auto-round")


def _read(settings: Config, repository: Repository) -> Quantization:
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):
        if settings.values.get(key):
            raise settings.refusal(f"a {key} (rotated weights) is not supported")
    default, extra = _scheme(settings), settings.section("extra_config")
    names: dict[Scheme | Unsupported, list[str]] = defaultdict(list)
    patterns = []
    for key in extra.values:
        scheme = if_supported(_scheme, settings.under(extra.section(key)))
        if re.fullmatch(r"[\w.]+", key):
            names[scheme].append(key)
        else:  # A pattern may match anywhere in a name.
            patterns.append((Modules([f"re:.*(?:{key})"], extra), scheme))
    named = [(Modules(listed, extra), scheme) for scheme, listed in names.items()]
    entries = settings.flattened("block_name_to_quantize") or settings.flattened(_OLD_BLOCKS_KEY)
    prefixes = [name.strip() for entry in entries for name in entry.split(",")]
    blocks = Modules(prefixes, settings)
    is_listed, is_packed = gptq.listed_modules(settings), gptq.packed_modules(repository)

    def is_quantized(module: str) -> bool:
        if any(modules.closeness(module) for modules, _ in named):
            return True
        if module == "lm_head" or gptq.AT_WRITERS_CHOICE.fullmatch(module):
            return is_packed(module)
        return is_listed(module) and (not prefixes or blocks.closeness(module) > 0)

    return Quantization(
        default=default,
        targets=(*named, *patterns),
        ignored=Modules(settings.items("modules_to_not_convert", str), settings),
        is_quantized=is_quantized,
    )


def _scheme(settings: Config) -> Scheme:
    if settings.count("bits") >= 16:
        return DENSE
    settings.choice("data_type", "int", "int_sym", "int_asym")
    if (bits := settings.count("act_bits", 16)) < 16:
        raise settings.refusal(f"activations of {bits} bits (act_bits) are not supported")
    if not settings.flag("sym", True):  # Only symmetric zero points would show a wrong guess.
        settings.text("packing_format")
    packing = settings.choice("packing_format", *_ZERO_OFFSETS, *_AWQ_PACKINGS)
    if packing in _AWQ_PACKINGS:
        scheme = autoawq.scheme(settings, gptq.group_of(settings))
    else:
        scheme = gptq.scheme(settings, _ZERO_OFFSETS[packing])
    source = settings.cite("quant_method", "packing_format", "bits", "group_size", "sym")
    return attrs.evolve(scheme, source=source)


READER = QuantizationReader(name="auto-round", read=_read, recognizes=_recognizes)
