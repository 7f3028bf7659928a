"""Triton functions that the decode and prefill kernels share.

A `block_table` is one sequence's row of the batch's `block_tables`: the ids of its pages in order.
An FP8 cache arrives as int8 with its `k_scale` and `v_scale`, which are None for any other.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

_OLD_TRITON = tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.0")))
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _inverse_rms(x: Tile, eps: Float, DIM: tl.constexpr) -> Tile:
    """Each row of x is a head, with zeros after its DIM values."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)


@triton.jit
def norm_and_rotate(
    heads: Tile, mask: Tile, gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, position: Int,
    DIM: tl.constexpr, PAIRS: tl.constexpr, ROTARY_SCALE: tl.constexpr, BLOCK_D: tl.constexpr,
) -> Tile:  # fmt: skip
    """Load heads of q or k, apply the RMS norm and the rotary embedding, and return float32.

    `heads` is a column of pointers to each head's first value, and `position` may be a column too.
    The result is [heads, BLOCK_D].
    """
    d = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(heads + d, mask & (d < DIM), 0).to(tl.float32)
    if gain is not None:
        scale = _inverse_rms(x, eps, DIM)
        x *= scale * (tl.load(gain + d, d < DIM, 0).to(tl.float32) + offset)
    if PAIRS:
        # The rotation mixes each value with a partner PAIRS places away. Loading the partner again
        # costs less than moving it between threads.
        rotated = d < 2 * PAIRS  # The other values get the angle 0, which leaves them as they are.
        other = (d + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads + other, mask & rotated, 0).to(tl.float32)
        if gain is not None:
            partner *= scale * (tl.load(gain + other).to(tl.float32) + offset)
        angle = position * tl.load(frequencies + d % PAIRS, rotated, 0)
        x = x * tl.cos(angle) + tl.where(d < PAIRS, -partner, partner) * tl.sin(angle)
        if ROTARY_SCALE != 1:
            x *= tl.where(rotated, ROTARY_SCALE, 1.0)
    return x


@triton.jit
def grow_queries(q: Tile, position: Int, GROWTH: tl.constexpr, PERIOD: tl.constexpr) -> Tile:
    if GROWTH != 0:
        q *= 1 + GROWTH * tl.log(1.0 + position // PERIOD)
    return q


@triton.jit
def _butterfly(x: Tile, DISTANCE: tl.constexpr) -> Tile:
    """Replace every two values that are so far apart with their sum and their difference."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    sums, is_second = tl.sum(pairs, 2, keep_dims=True), tl.arange(0, 2)[None, None, :, None] == 1
    return tl.reshape(tl.where(is_second, sums - 2 * pairs, sums), x.shape)


@triton.jit
def hadamard(x: Tile) -> Tile:
    return _butterfly(_butterfly(_butterfly(x, 1), 2), 4)


@triton.jit
def _to_e4m3(x: Tile) -> Tile:
    """Return the bits of the nearest e4m3 value, in arithmetic that every card has."""
    size = tl.minimum(tl.abs(x), 448.0)
    # Adding 2^20 times the value's power of two leaves three bits of its mantissa. The subnormals
    # all have the power 2^-6.
    power = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000) + (20 << 23)
    large = power.to(tl.float32, bitcast=True)
    bits = (((size + large) - large) * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    return tl.where(x < 0, bits - 128, bits).to(tl.int8)


@triton.jit
def _load_cached(address: Tile, mask: Tile) -> Tile:
    """Load keys or values. Those in FP8 become float16, and 256 times too small."""
    x = tl.load(address, mask, 0)
    if x.dtype == tl.int8:
        # The sign's extension leaves a copy of it in the exponent's top bit, which is cleared.
        x = ((x.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
    return x


@triton.jit
def _cache_offsets(
    block_table: Ptr, position: Tile, mask: Tile, kv_head: Int,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
) -> Tile:  # fmt: skip
    """The offsets of a sequence's tokens in a cache of shape [pages, KV_HEADS, PAGE, DIM]."""
    page = tl.load(block_table + position // PAGE, mask, 0).to(tl.int64)
    return ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM


@triton.jit
def write_kv(
    keys: Ptr, values: Ptr, k_scale: Float | None, v_scale: Float | None,
    block_table: Ptr, position: Int, kv_head: Int, k: Ptr, v: Ptr,
    gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, v_eps: Float | None,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    ROTARY_SCALE: tl.constexpr, HADAMARD: tl.constexpr, BLOCK_D: tl.constexpr,
    DRAFTS: tl.constexpr = False,
) -> None:  # fmt: skip
    """Normalize and rotate a token's key for one KV head, and cache it with its value.

    With a `v_eps`, the value gets an RMS norm that has no weight. With `DRAFTS`, `position`, `k`
    and `v` are columns of several tokens.
    """
    d = tl.arange(0, BLOCK_D)[None, :]
    address = _cache_offsets(block_table, position, True, kv_head, KV_HEADS, PAGE, DIM) + d
    value = tl.load(v + d, d < DIM)
    if v_eps is not None:
        value = tl.where(d < DIM, value.to(tl.float32), 0)
        value *= _inverse_rms(value, v_eps, DIM)
    key = norm_and_rotate(
        k, True, gain, eps, offset, frequencies, position, DIM, PAIRS, ROTARY_SCALE, BLOCK_D
    )
    if HADAMARD:
        key = hadamard(key / 8)
    if DRAFTS:
        # Earlier rows multiply a draft's value by zero, which would not stop a NaN. Their mask does
        # stop one in its score. So the key takes the NaN, for the rows that attend to this token.
        is_finite = (tl.abs(value.to(tl.float32)) < float("inf")) | (d >= DIM)
        all_finite = tl.min(is_finite.to(tl.int32), 1, keep_dims=True) == 1
        key, value = tl.where(all_finite, key, float("nan")), tl.where(all_finite, value, 0)
    if k_scale is not None:
        key, value = _to_e4m3(key / k_scale), _to_e4m3(value.to(tl.float32) / v_scale)
    tl.store(keys + address, key, d < DIM)
    tl.store(values + address, value, d < DIM)


@triton.jit
def _proxy_fence() -> None:
    """On Hopper, wgmma needs this fence before it reads shared memory that cp.async wrote.

    Triton inserts the fence by itself from 3.7.1 on.
    """
    if _OLD_TRITON and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        tl.inline_asm_elementwise("fence.proxy.async.shared::cta;", "=r", [], tl.int32, False, 1)


@triton.jit
def window_start(position: Tile, window: Int) -> Tile:
    """The oldest position that the token at `position` attends to."""
    return tl.maximum(position + 1 - window, 0)


@triton.jit
def online_softmax(
    q: Tile, last: Tile, window: Int | None,
    keys: Ptr, values: Ptr, k_scale: Float | None, v_scale: Float | None,
    block_table: Ptr, begin: Int, end: Int, kv_head: Int, scale: Float,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Attend with the rows of q to the cached positions in `range(begin, end)`.

    Each query sees no position after its `last`, and only `window` positions if that is given. If
    the range ends within a tile, a query whose `last` lies beyond it gets a meaningless result.
    Returns the output and each row's log-sum-exp (LSE), in base 2.
    """
    d = tl.arange(0, q.shape[1])[None, :]
    if k_scale is not None:
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
        scale *= 256 * k_scale
    # A window can hide a whole tile from a query. The running maximum then has to be finite,
    # because the difference of two infinities is NaN.
    row_max = tl.full((q.shape[0],), -float("inf") if window is None else -1e30, tl.float32)
    row_sum = tl.zeros((q.shape[0],), tl.float32)
    acc = tl.zeros(q.shape, tl.float32)
    for first in range(begin, end, BLOCK_N):
        position = first + tl.arange(0, BLOCK_N)
        tokens = _cache_offsets(block_table, position, position < end, kv_head, KV_HEADS, PAGE, DIM)
        address = tokens[:, None] + d
        readable = (position < end)[:, None] & (d < DIM)
        k = _load_cached(keys + address, readable)
        if q.shape[0] >= 64:  # Triton uses wgmma only for 64 rows or more.
            _proxy_fence()
        scores = tl.dot(q, k.T) * (scale * _LOG2_E)
        scores = tl.where(position[None, :] <= last, scores, -float("inf"))
        if window is not None:
            oldest = window_start(last, window)
            scores = tl.where(position[None, :] >= oldest, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        v = _load_cached(values + address, readable)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        row_sum = row_sum * rescale + tl.sum(p, 1)
        row_max = new_max
    if v_scale is not None:
        acc *= 256 * v_scale
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def share_beside_sink(lse: Tile, sink: Ptr) -> Tile:
    """The share of a softmax that tokens with this LSE keep, when a sink's logit joins theirs."""
    logit = tl.load(sink) * _LOG2_E
    largest = tl.maximum(lse, logit)
    tokens = tl.exp2(lse - largest)
    return tokens / (tokens + tl.exp2(logit - largest))


@triton.jit
def apply_gate(y: Tile, gate: Ptr, address: Tile, mask: Tile) -> Tile:
    if gate is not None:
        y *= tl.sigmoid(tl.load(gate + address, mask, 0).to(tl.float32))
    return y


@triton.jit
def merge_partials(
    out: Ptr, partials: Ptr, lses: Ptr, splits: Tile, used: Tile,
    gate: Ptr, gate_start: Int, is_real: Int, sinks: Ptr, head: Int,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a head's partial outputs, weighted by their LSEs, and store the gated result at `out`.

    `splits` are their indices. They know nothing of a sink, so it counts once, here.
    """
    d = tl.arange(0, BLOCK_D)
    y = tl.load(
        partials + splits[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :], 0
    )
    # A padded row uses no split. With a finite default its output is zero; -inf would give NaN.
    lse = tl.load(lses + splits, used, -1e30)
    largest = tl.max(lse)
    weights = tl.exp2(lse - largest)
    merged = tl.sum(y * weights[:, None], 0) / tl.sum(weights)
    if sinks is not None:
        merged *= share_beside_sink(largest + tl.log2(tl.sum(weights)), sinks + head)
    tl.store(out + d, apply_gate(merged, gate, gate_start + d, (d < DIM) & is_real), d < DIM)
