"""What there is to select for: a model's layers, hand-made requests, or typical ones."""

from collections.abc import Iterable
from typing import Any

import torch

from core import ops
from core.errors import ArchfitError
from core.model.layers import Model

Demand = dict[ops.Request, list[str]]
"""Each distinct request, with the names of the layers that make it."""

TYPICAL_FORMATS: dict[str, dict[str, Any]] = {
    "dense": {"format": "dense"},
    "fp8": {"format": "fp8", "quantized_inputs": True},
    "int4": {"format": "int4", "group_size": 128, "zero_points": True},
    "nvfp4": {"format": "nvfp4", "quantized_inputs": True},
}


def model_demand(model: Model) -> Demand:
    demand: Demand = {}
    for layer in model.layers:
        demand.setdefault(layer.request, []).append(layer.name)
    demand[ops.LayerOpsRequest(dtype=model.dtype, max_rows=model.max_step_tokens)] = []
    demand[ops.LoadRequest(dtype=model.dtype)] = []
    return demand


def hand_made_demand(requests: Iterable[ops.Request]) -> Demand:
    listed = list(requests) if isinstance(requests, Iterable) else None
    if listed is None or not all(isinstance(request, ops.Request) for request in listed):
        raise ArchfitError(f"requests must be a list of core.ops requests, not {requests!r}")
    return {request: [] for request in listed}


def glue_for(request: ops.Request) -> ops.LayerOpsRequest:
    """The layer ops that go with a request."""
    return ops.LayerOpsRequest(dtype=request.dtype, max_rows=request.max_rows)


def placement_for(request: ops.MoeRequest) -> ops.PlacementRequest:
    """What it takes to offload a request's experts."""
    return ops.PlacementRequest(
        dtype=request.dtype, max_rows=request.max_rows, experts=request.experts, top_k=request.top_k
    )


def typical_requests(dtype: torch.dtype, rows: int) -> list[ops.Request]:
    """One for each operation and weight format, small enough to verify quickly anywhere.

    A placement's follows from the experts', where it is wanted.
    """
    common: dict[str, Any] = {"dtype": dtype, "max_rows": rows}
    norm, formats = ops.Norm(1e-6), TYPICAL_FORMATS.values()
    gemm: dict[str, Any] = {"in_features": 1024, "out_features": 1024, "norm": norm, **common}
    moe: dict[str, Any] = {"hidden": 1024, "intermediate": 256, "experts": 16, "top_k": 4, **common}
    return [
        *(ops.GemmRequest(residual=True, **gemm, **weights) for weights in formats),
        ops.AttentionRequest(
            heads=8, kv_heads=2, head_dim=128, rotary_dim=128, qk_norm=norm, **common
        ),
        ops.RecurrenceRequest(key_heads=2, value_heads=4, key_dim=128, value_dim=128, **common),
        *(ops.MoeRequest(**moe, **weights) for weights in formats),
        ops.LayerOpsRequest(**common),
        ops.LoadRequest(dtype=dtype),
    ]
