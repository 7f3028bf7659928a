"""compressed-tensors, as llmcompressor writes it: groups of targets, each with its format."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Stored
from core.checkpoint.quantization import floats, groups
from core.checkpoint.quantization.kv_cache import KVScheme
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
from core.formats import MXFP4_BLOCK, NVFP4_BLOCK, nibbles
from core.formats.act_order import ACT_ORDER


def _recognizes(settings: Config) -> bool:
    return method_of(settings) == "compressed_tensors"


def _read(settings: Config, repository: Repository) -> Quantization:
    if settings.section("transform_config").values:
        raise settings.refusal("a transform_config (rotated weights) is not supported")
    # A "dense" one stores its zeros like any other weight.
    sparsity = settings.section("sparsity_config")
    if (sparse := sparsity.text("format", "dense")) != "dense":
        raise settings.refusal(f"the sparse format {sparse!r} is not supported")
    if settings.section("moe_sparsity_config").values:
        raise settings.refusal("a moe_sparsity_config (pruned experts) is not supported")
    config_groups = settings.section("config_groups")
    if not config_groups.values and "kv_cache_scheme" not in settings and not sparsity.values:
        raise settings.refusal("config_groups is missing")
    read_scheme = functools.partial(_scheme, layout=settings.text("format", ""))
    # The scheme of each target. If two groups list a target, the last one wins.
    schemes: dict[str, Scheme | Unsupported] = {}
    notes = []
    for group in map(config_groups.section, config_groups.values):
        listed = group.items("targets", str)
        if "weights" not in group:
            schemes |= dict.fromkeys(listed, DENSE)
            notes.append(f"the activations of {', '.join(listed)} are not quantized")
            continue
        if classes := [name for name in listed if name[:1].isupper() and name != "Linear"]:
            raise group.refusal(f"quantizing {classes[0]} modules is not supported; Linear is")
        schemes |= dict.fromkeys(listed, scheme := if_supported(read_scheme, group))
        if isinstance(scheme, Unsupported) or scheme.quantized_inputs or scheme.dynamic_inputs:
            continue
        if (inputs := group.section("input_activations")).values:
            notes.append(floats.weight_only_note(scheme, _rounding(inputs)))
    return Quantization(
        default=schemes.get("Linear", DENSE),
        targets=tuple(_by_precedence(schemes, config_groups)),
        # llmcompressor lists a Gated DeltaNet as ignored even if the projections in it are not.
        ignored=Modules(settings.items("ignore", str), settings, exact=True),
        kv_cache=KVScheme.read(settings),
        notes=tuple(dict.fromkeys(notes)),
    )


def _by_precedence(
    schemes: dict[str, Scheme | Unsupported], origin: Config
) -> Iterator[tuple[Modules, Scheme | Unsupported]]:
    """Order the targets as compressed-tensors does: names first, then patterns alphabetically."""
    names: dict[Scheme | Unsupported, list[str]] = defaultdict(list)
    for target, scheme in schemes.items():
        if not target.startswith("re:"):
            names[scheme].append(target)
    for scheme, listed in names.items():
        yield Modules(listed, origin, exact=True), scheme
    for pattern in sorted(target for target in schemes if target.startswith("re:")):
        yield Modules([pattern], origin), schemes[pattern]


def _scheme(group: Config, layout: str) -> Scheme:
    scheme, weights = _in_layout(group, group.text("format", layout)), group.section("weights")
    keys = ("type", "num_bits", "strategy", "group_size", "block_structure", "actorder")
    return attrs.evolve(scheme, source=weights.cite(*filter(weights.__contains__, keys)))


def _in_layout(group: Config, layout: str) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if "output_activations" in group:
        raise group.refusal("quantized output_activations are not supported")
    kind, strategy = _kind(weights), weights.text("strategy", "group")
    symmetric, inputs_kind = weights.flag("symmetric", True), inputs.values and _kind(inputs)
    rounding = inputs.values and _rounding(inputs)
    match layout, kind, strategy:
        case "pack-quantized", "int4", "group" | "channel" if not inputs_kind:
            whole_row = strategy == "channel" or weights.values.get("group_size") == -1
            size = None if whole_row else weights.count("group_size")
            return _int4(size, not symmetric, _is_act_order(weights) and not whole_row)
        case "nvfp4-pack-quantized", "float4", "tensor_group" if (
            symmetric and weights.count("group_size") == NVFP4_BLOCK
        ):
            names = ("weight_packed", "weight_global_scale", "input_global_scale")
            return floats.nvfp4(inputs_kind == kind, *names, inverted=True)
        case "float-quantized" | "naive-quantized", "float8", "tensor" | "channel" if symmetric:
            static = inputs_kind == kind and not inputs.values.get("dynamic")
            by_token = rounding == "dynamic float8 by token"
            return floats.fp8(static, by_token, row=(1,) if strategy == "channel" else None)
        case "float-quantized" | "naive-quantized", "float8", "block" if symmetric:
            block = floats.block_of(weights, "block_structure")
            by_group = rounding == f"dynamic float8 by group of {block[1]}"
            return floats.fp8_block(block, by_group, "weight_scale", has_exponents=True)
        case "mxfp4-pack-quantized", "float4", "group" if (
            symmetric and weights.count("group_size") == MXFP4_BLOCK
        ):
            return floats.mxfp4(".weight_packed", ".weight_scale")
    activations = f" and {inputs_kind} activations" if inputs_kind else ""
    raise group.refusal(
        f"the format {layout!r} with {kind} weights by {strategy}{activations} is not supported; "
        "pack-quantized int4, nvfp4-pack-quantized, mxfp4-pack-quantized, and float-quantized by "
        "tensor, channel or block are"
    )


def _kind(values: Config) -> str:
    return f"{values.text('type', 'int')}{values.count('num_bits')}"


def _rounding(inputs: Config) -> str:
    """Describe how activations are to be quantized, as in "dynamic float8 by token"."""
    when = "dynamic" if inputs.values.get("dynamic") else "static"
    kind = _kind(inputs) if inputs.flag("symmetric", True) else f"asymmetric {_kind(inputs)}"
    size = f" of {inputs.values['group_size']}" if "group_size" in inputs else ""
    return f"{when} {kind} by {inputs.text('strategy', 'tensor')}{size}"


def _is_act_order(weights: Config) -> bool:
    """Only an order by group changes the layout. Early releases wrote it as true."""
    if isinstance(flag := weights.values.get("actorder"), bool):
        return flag
    order = weights.choice("actorder", "weight", "static", "group", "dynamic")
    return order in ("group", "dynamic")


def _int4(group: int | None, zero_points: bool, act_order: bool) -> Scheme:
    """The int4 scheme. A word packs eight inputs in order, so its bytes need no conversion."""

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        count = inputs // (group or inputs)
        words, zero_words = (outputs, -(-inputs // 8)), (-(-outputs // 8), count)
        zeros = _zeros(outputs)
        return {
            "codes": Stored(f"{module}.weight_packed", words, torch.int32, row_bytes=inputs // 2),
            "scales": Stored(f"{module}.weight_scale", (outputs, count)),
            "zeros": Stored(f"{module}.weight_zero_point", zero_words, torch.int32, zeros),
            "g_idx": groups.scattered(f"{module}.weight_g_idx", inputs, group or inputs),
        }

    def implied(module: str, outputs: int, inputs: int) -> list[Stored]:
        found = []
        if not zero_points:
            zeros = spell(module, outputs, inputs)["zeros"]
            found.append(attrs.evolve(zeros, rule=groups.all_eight(0, "symmetric")))
        if not act_order:
            found.append(groups.consecutive(f"{module}.weight_g_idx", inputs, group, "actorder"))
        return found

    return Scheme(
        format=ACT_ORDER.name if act_order else "int4",
        group_size=group,
        zero_points=zero_points,
        spell=spell,
        implied=implied,
        outputs_per_word=8 if zero_points else 1,
        inputs_per_word=8,
    )


@functools.cache
def _zeros(outputs: int) -> Callable[[Tensor], Tensor]:
    def convert(words: Tensor) -> Tensor:  # A word packs the zero points of eight outputs.
        values = torch.unflatten(nibbles(words.view(torch.uint8)), 2, (-1, 8))
        return values.mT.flatten(1, 2)[:, :outputs]

    return convert


READER = QuantizationReader(name="compressed-tensors", read=_read, recognizes=_recognizes)
