"""Small requests for a backend whose tests name none: a regular and an odd one of each kind."""

from collections.abc import Iterator
from typing import Any

from core import ops
from core.selection.demand import TYPICAL_FORMATS
from core.selection.discovery import Offer

_NORM = ops.Norm(1e-6, offset=1.0)
_SHAPES: dict[str, tuple[Any, list[dict[str, Any]]]] = {
    "gemm": (
        ops.GemmRequest,
        [
            {"in_features": 256, "out_features": 256, "norm": _NORM, "swiglu": True},
            {"in_features": 384, "out_features": 72, "bias": True, "residual": True, "alpha": 0.5},
        ],
    ),
    "attention": (
        ops.AttentionRequest,
        [
            {"heads": 4, "kv_heads": 2, "head_dim": 128, "rotary_dim": 128},
            {"heads": 3, "kv_heads": 1, "head_dim": 64, "rotary_dim": 16}
            | {"qk_norm": _NORM, "gated": True, "scale": 0.1},
        ],
    ),
    "recurrence": (
        ops.RecurrenceRequest,
        [
            {"key_heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128},
            {"key_heads": 1, "value_heads": 3, "key_dim": 32, "value_dim": 16},
        ],
    ),
    "moe": (
        ops.MoeRequest,
        [
            {"hidden": 256, "intermediate": 128, "experts": 8, "top_k": 2},
            {"hidden": 128, "intermediate": 384, "experts": 5, "top_k": 3, "renormalize": False},
        ],
    ),
    "placement": (ops.PlacementRequest, [{"experts": 8, "top_k": 2}, {"experts": 37, "top_k": 3}]),
    "layer_ops": (ops.LayerOpsRequest, [{}]),
    "load": (ops.LoadRequest, [{}]),
}


def samples(offer: Offer, rows: int) -> Iterator[ops.Request]:
    """In every dtype and weight format that it declares. Its limits may rule some out."""
    backend, (kind, shapes) = offer.backend, _SHAPES[offer.op]
    formats: list[dict[str, Any]] = [{}]
    if offer.op in ("gemm", "moe"):
        formats = [weights for name, weights in TYPICAL_FORMATS.items() if name in backend.formats]
        formats += [{"format": "int4", "group_size": 32}] * ("int4" in backend.formats)
    rows = min(backend.max_rows or rows, rows)
    for dtype in backend.dtypes:
        for keywords in (shape | weights for shape in shapes for weights in formats):
            yield kind(dtype=dtype, max_rows=rows, **keywords)
