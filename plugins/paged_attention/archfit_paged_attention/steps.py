"""What decode and prefill both do: take in a token, sweep the cache, and gate the result."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

_OLD_TRITON = tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.0")))


@triton.jit
def norm_and_rotate(
    heads: Tile, live: Tile, gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, position: Int,
    DIM: tl.constexpr, PAIRS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> Tile:  # fmt: skip
    """Load the heads that a column of pointers leads to, as float32 [heads, BLOCK_D]."""
    d = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(heads + d, live & (d < DIM), 0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= scale * (tl.load(gain + d, d < DIM, 0).to(tl.float32) + offset)
    if PAIRS:
        # Loading each value's partner again costs less than moving it between threads.
        turned = d < 2 * PAIRS  # the others get the angle 0
        other = (d + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads + other, live & turned, 0).to(tl.float32)
        if gain is not None:
            partner *= scale * (tl.load(gain + other).to(tl.float32) + offset)
        angle = position * tl.load(frequencies + d % PAIRS, turned, 0)
        x = x * tl.cos(angle) + tl.where(d < PAIRS, -partner, partner) * tl.sin(angle)
    return x


@triton.jit
def _places(
    pages: Ptr, position: Tile, live: Tile, kv_head: Int,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
) -> Tile:  # fmt: skip
    """Where a sequence's positions lie in a cache [pages, KV_HEADS, PAGE, DIM]."""
    page = tl.load(pages + position // PAGE, live, 0).to(tl.int64)
    return ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM


@triton.jit
def append(
    keys: Ptr, values: Ptr, pages: Ptr, position: Int, kv_head: Int, k: Ptr, v: Ptr,
    gain: Ptr, eps: Float, offset: Float, frequencies: Ptr,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Write one token's key and value of one head to the cache."""
    d = tl.arange(0, BLOCK_D)[None, :]
    place = _places(pages, position, True, kv_head, KV_HEADS, PAGE, DIM) + d
    value = tl.load(v + d, d < DIM)
    key = norm_and_rotate(k, True, gain, eps, offset, frequencies, position, DIM, PAIRS, BLOCK_D)
    tl.store(keys + place, key, d < DIM)
    tl.store(values + place, value, d < DIM)


@triton.jit
def _proxy_fence() -> None:
    """Hopper's wgmma needs this before it reads what cp.async wrote. Triton adds it from 3.7.1."""
    if _OLD_TRITON and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        tl.inline_asm_elementwise("fence.proxy.async.shared::cta;", "=r", [], tl.int32, False, 1)


@triton.jit
def window_start(position: Tile, window: Int) -> Tile:
    """The oldest position that the token at `position` attends to."""
    return tl.maximum(position + 1 - window, 0)


@triton.jit
def sweep(
    q: Tile, last: Tile, window: Int | None,
    keys: Ptr, values: Ptr, pages: Ptr, begin: Int, end: Int, kv_head: Int, scale: Float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Online softmax of q over positions `begin` to `end`, each query seeing up to its `last`.

    Returns the attended values, and the base-2 logarithm of each softmax's denominator.
    """
    d = tl.arange(0, q.shape[1])[None, :]
    # A window can hide a whole tile from a query. The running maximum then has to be finite,
    # because the difference of two infinities is NaN.
    best = tl.full((q.shape[0],), -float("inf") if window is None else -1e30, tl.float32)
    mass = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, BLOCK_N):
        position = first + tl.arange(0, BLOCK_N)
        place = _places(pages, position, position < end, kv_head, KV_HEADS, PAGE, DIM)[:, None] + d
        written = (position < end)[:, None] & (d < DIM)
        k = tl.load(keys + place, written, 0)
        if q.shape[0] >= 64:  # fewer rows do not take wgmma
            _proxy_fence()
        scores = tl.dot(q, k.T) * (scale * 1.4426950408889634)
        scores = tl.where(position[None, :] <= last, scores, -float("inf"))
        if window is not None:
            # Rows that only pad the tile take the last real query's window, so none is empty.
            oldest = window_start(tl.minimum(last, end - 1), window)
            scores = tl.where(position[None, :] >= oldest, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        v = tl.load(values + place, written, 0)
        total = tl.dot(shares.to(v.dtype), v, total * kept[:, None])
        mass = mass * kept + tl.sum(shares, 1)
        best = new_best
    return total / mass[:, None], best + tl.log2(mass)


@triton.jit
def gated(y: Tile, gate: Ptr, place: Tile, live: Tile) -> Tile:
    if gate is not None:
        y *= tl.sigmoid(tl.load(gate + place, live, 0).to(tl.float32))
    return y
