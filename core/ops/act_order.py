"""Weights in activation order on a plain int4 backend.

Their columns are sorted by group once, and each call gathers its input into that order.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats.act_order import ACT_ORDER, SORTING_BYTES, ActOrderWeight
from core.formats.int4 import INT4
from core.ops.gemm import Gemm, GemmRequest, GemmWeights
from core.ops.moe import Banks, Moe, MoeRequest, MoeWeights

_Request = GemmRequest | MoeRequest
R = TypeVar("R", bound=_Request)

_SMALLEST_GROUP = 32  # that int4 kernels commonly take
_INDEX_BYTES = torch.int64.itemsize


def sorted_request(request: R) -> R:
    """The int4 request for the sorted weights. It does not depend on their order."""
    if isinstance(request, GemmRequest):
        inputs, size = _sorted_inputs(request, request.in_features)
        sizes: dict[str, Any] = {"in_features": inputs}
    else:
        inputs, size = _sorted_inputs(request, request.intermediate)
        # Each route becomes a row, and a call must hold those of one token.
        sizes = {"intermediate": inputs, "max_rows": max(request.max_rows, request.top_k)}
    return attrs.evolve(request, format=INT4.name, group_size=size, input_slices=None, **sizes)


def _sorted_inputs(request: _Request, inputs: int) -> tuple[int, int | None]:
    """The number of sorted columns, and the size of their groups.

    A rank's slice has any part of each group. That is padded to whole smaller groups, and there is
    room for the worst case.
    """
    if not request.input_slices or not (size := request.group_size):
        return inputs, request.group_size
    whole, piece = inputs * request.input_slices, math.gcd(size, _SMALLEST_GROUP)
    padded, grain = inputs + whole // size * (piece - 1), ACT_ORDER.input_block(request.variant)
    return min(whole, padded + -padded % grain), piece


def build_sorted(request: _Request, weights: Any, build: Callable[[Any, Any], Any]) -> Gemm | Moe:
    """Make the request's operation with `build`, which takes a sorted request and its weights."""
    if isinstance(request, GemmRequest):
        return _gemm(request, weights, build)
    return _moe(request, weights, build)


def _gemm(
    request: GemmRequest,
    weights: GemmWeights[ActOrderWeight],
    build: Callable[[GemmRequest, Any], Gemm],
) -> Gemm:
    served = sorted_request(request)
    inputs = served.in_features
    if request.norm and inputs != request.in_features:
        raise ArchfitError("a norm takes a whole row, so it cannot be fused with input_slices")
    weight, order = weights.weight.sort_by_group(inputs, served.group_size or inputs)
    gain = None if weights.norm is None else weights.norm[order]
    product = build(served, GemmWeights(weight, gain, weights.bias))

    def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.index_select(1, order)
        return product(x) if residual is None else product(x, residual)

    return gemm


def _moe(
    request: MoeRequest,
    weights: MoeWeights[Any],
    build: Callable[[MoeRequest, Any], Moe],
) -> Moe:
    """Down's order goes into the rows of gate and up. Their own order is one more bank."""
    served, hidden, top_k = sorted_request(request), request.hidden, request.top_k
    inner, size = served.intermediate, served.group_size
    down, taken = weights.down.sort_by_group(inner, size or inner)
    rows = torch.cat([taken, taken + request.intermediate], -1) if request.is_gated else taken
    gate_up, orders = weights.gate_up.sort_by_group(hidden, size or hidden, rows)
    bias = None if weights.gate_up_bias is None else weights.gate_up_bias.gather(1, rows)
    moe = build(served, attrs.evolve(weights, gate_up=gate_up, down=down, gate_up_bias=bias))
    run_sorted = moe.run  # `moe` would keep its banks on the device after they are offloaded.
    is_own = torch.eye(top_k, dtype=torch.bool, device=orders.device)

    def run_some(banks: Banks, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """Give each route a row in its expert's order, on which the other routes are -1."""
        order = banks[-1][ids.clamp(0, len(banks[-1]) - 1)]
        inputs = x[:, None].expand(-1, top_k, -1).gather(2, order).flatten(0, 1)
        ids = torch.where(is_own, ids[:, None], -1).flatten(0, 1)
        outputs = run_sorted(banks[:-1], inputs, ids, shares.repeat_interleave(top_k, 0))
        return outputs.view(len(x), top_k, hidden).sum(1)

    def run(banks: Banks, *by_token: Tensor) -> Tensor:
        pieces = zip(*(each.split(served.max_rows // top_k) for each in by_token), strict=True)
        results = [run_some(banks, *piece) for piece in pieces]
        return results[0] if len(results) == 1 else torch.cat(results)

    return Moe(banks=(*moe.banks, orders), route=moe.route, run=run)


def order_bytes(request: _Request) -> int:
    """What the operation keeps besides the sorted weights."""
    if isinstance(request, GemmRequest):
        return _INDEX_BYTES * sorted_request(request).in_features
    return _INDEX_BYTES * request.experts * request.hidden


def gather_bytes(request: _Request) -> int:
    """What a call holds besides the backend's workspace."""
    served, itemsize = sorted_request(request), request.dtype.itemsize
    if isinstance(served, GemmRequest):
        return served.max_rows * served.in_features * itemsize
    # A route has its order, input, output, ids and shares. The pieces' results wait to be joined.
    return served.max_rows * (served.hidden * (_INDEX_BYTES + 3 * itemsize) + 8 * served.top_k)


def sorting_bytes(request: _Request) -> int:
    """What a build holds besides the records and the backend's own layout."""
    return sorted_request(request).record_bytes + SORTING_BYTES
