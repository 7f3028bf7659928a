"""The hooks. Each returns a plugin's backends for one operation, and does nothing else.

They are not named after the bare operation because plugins name submodules so, and importing a
submodule replaces its namesake in the package.
"""

from collections.abc import Iterable

import pluggy

from core.backend import Backend

PROJECT = "archfit"
OPS = ("load", "gemm", "attention", "recurrence", "moe", "placement", "layer_ops")

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def load_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (LoadRequest, None) into a `Load`."""


@hookspec
def gemm_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (GemmRequest, GemmWeights) into a `Gemm`."""


@hookspec
def attention_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (AttentionRequest, AttentionWeights) into an `Attention`."""


@hookspec
def recurrence_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (RecurrenceRequest, RecurrenceWeights) into a `Recurrence`."""


@hookspec
def moe_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (MoeRequest, MoeWeights) into a `Moe`."""


@hookspec
def placement_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (PlacementRequest, None) into a `Placement`."""


@hookspec
def layer_ops_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends that build (LayerOpsRequest, None) into `LayerOps`."""
