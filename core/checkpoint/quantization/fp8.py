"""`quant_method: fp8`, as Qwen, DeepSeek and Mistral ship it: scales by block or by tensor."""

import attrs

from core.checkpoint.config import Config
from core.checkpoint.quantization import floats
from core.checkpoint.quantization.names import Modules, tensor_names
from core.checkpoint.quantization.readers import QuantizationReader
from core.checkpoint.quantization.scheme import Quantization
from core.checkpoint.repository import Repository

_GATES = (".in_proj_a.weight", ".in_proj_b.weight", ".in_proj_ba.weight")


def _read(settings: Config, repository: Repository) -> Quantization:
    settings.choice("fmt", "e4m3")
    settings.choice("expert_dtype", "fp8")
    if "weight_scale_semantics" in settings:
        raise settings.refusal(
            "GPTQModel's FP8 (weight_scale_semantics), whose scales are divisors, is not supported"
        )
    is_dynamic = settings.choice("activation_scheme", "dynamic", "static") == "dynamic"
    has_exponents = settings.choice("scale_fmt", "float", "ue8m0") == "ue8m0"
    notes: tuple[str, ...] = ()
    if "weight_block_size" in settings:
        block = floats.block_of(settings, "weight_block_size")
        scheme = floats.fp8_block(block, is_dynamic, "weight_scale_inv", has_exponents)
        if not is_dynamic:
            notes = (floats.weight_only_note(scheme, "static float8"),)
    else:
        scheme = floats.fp8(quantized_inputs=not is_dynamic, dynamic_inputs=is_dynamic)
    source = settings.cite("quant_method", "weight_block_size", "activation_scheme", "scale_fmt")
    lists = ("modules_to_not_convert", "ignored_layers")
    ignored = [name for key in lists for name in settings.items(key, str)]
    ignored += _dense_unlisted(tensor_names(repository))
    return Quantization(
        default=attrs.evolve(scheme, source=source), ignored=Modules(ignored, settings), notes=notes
    )


def _dense_unlisted(names: set[str]) -> list[str]:
    """The modules that writers leave dense without listing them, unless they have a scale.

    Most leave the head. transformers leaves a Gated DeltaNet's gates, which fill no whole block.
    """
    gates = (name for name in names if name.endswith(_GATES))
    return [
        module
        for module in ("lm_head", *(name.removesuffix(".weight") for name in gates))
        if names.isdisjoint(f"{module}.{scale}" for scale in floats.SCALE_NAMES)
    ]


READER = QuantizationReader(name="fp8", read=_read)
