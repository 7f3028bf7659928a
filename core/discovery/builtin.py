"""The built-in plugin: the references, formats, readers and families, behind the usual hooks."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import attrs

from core.backend import API_VERSION, Backend, Priority
from core.checkpoint.quantization import (
    auto_round,
    autoawq,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from core.formats import WeightFormat, registry
from core.hookspecs import hookimpl
from core.models.families import FAMILIES
from core.ops.matrix import DYNAMIC_INPUTS
from core.ops.table import OPERATIONS, OpSpec

NAME = "reference"

_READERS = (autoawq, compressed_tensors, modelopt, fp8, gptq, auto_round, mxfp4)


def hooks(added_formats: Sequence[WeightFormat] = ()) -> object:
    """Build a stand-in for this plugin's module. Its references also take `added_formats`."""
    formats = [*registry.BUILT_IN, *added_formats]
    offered: dict[str, Sequence[object]] = {
        **{spec.hook: _references(spec, formats) for spec in OPERATIONS.values()},
        "weight_formats": registry.BUILT_IN,
        "quantization_readers": [module.READER for module in _READERS],
        "model_families": FAMILIES,
    }
    implementations = {hook: _returning(objects) for hook, objects in offered.items()}
    return SimpleNamespace(ARCHFIT_API=API_VERSION, **implementations)


def _returning(objects: Sequence[object]) -> Callable[[], Sequence[object]]:
    return hookimpl(lambda: objects)


def _references(spec: OpSpec, formats: Sequence[WeightFormat]) -> list[Backend]:
    if (reference := spec.reference) is None:
        return []
    exact = Backend(
        name="torch",
        build=lambda request, weights, device: reference.build(request, weights),
        priority=Priority.REFERENCE,
        targets=["cpu", "sm_50"],
        tested_on=["cpu", "sm_90"],
        capturable=reference.capturable,
        dtypes=["float32", "bfloat16", "float16"],
        features=[name for name in spec.features if name != DYNAMIC_INPUTS],
        fused=True,
        workspace=lambda request, device: reference.workspace(request),
    )
    if not spec.matrix_inputs:
        return [exact]
    # It rounds activations as FP8 and FP4 tensor cores would, and wins only when it is forced.
    emulated = attrs.evolve(
        exact,
        name="emulated",
        build=lambda request, weights, device: reference.build(request, weights, round_inputs=True),
        priority=Priority.REFERENCE - 1,
        formats=[f.name for f in formats if f.takes("quantized_inputs") or f.takes(DYNAMIC_INPUTS)],
        features=list(spec.features),
        quantizes_inputs=True,
    )
    return [attrs.evolve(exact, formats=[each.name for each in formats]), emulated]
