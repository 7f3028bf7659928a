"""The hooks. Each returns a plugin's backends for one operation, and does nothing else."""

from collections.abc import Iterable

import pluggy

from core.backend import Backend

PROJECT = "archfit"
OPS = ("load", "gemm", "attention", "recurrence", "moe", "layer_ops")

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def load() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (LoadRequest, None) into a `Load`."""


@hookspec
def gemm() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (GemmRequest, GemmWeights) into a `Gemm`."""


@hookspec
def attention() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (AttentionRequest, AttentionWeights) into an `Attention`."""


@hookspec
def recurrence() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (RecurrenceRequest, RecurrenceWeights) into a `Recurrence`."""


@hookspec
def moe() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (MoeRequest, MoeWeights) into a `Moe`."""


@hookspec
def layer_ops() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (LayerOpsRequest, None) into `LayerOps`."""
