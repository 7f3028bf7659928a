"""Split-KV decode, for sequences with one new token.

`split_kernel` attends to each split of a context separately, and stores a partial output and its
log-sum-exp (LSE). `merge_kernel` combines them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_paged_attention.kernel_helpers import (
    Float,
    Int,
    Ptr,
    apply_gate,
    grow_queries,
    hadamard,
    norm_and_rotate,
    online_softmax,
    share_beside_sink,
    window_start,
    write_kv,
)


@triton.jit
def _attended(length: Int, window: Int | None) -> Int:
    """How many tokens of a context its last token attends to."""
    if window is not None:
        length = tl.minimum(length, window)
    return length


@triton.jit
def _split_size(length: Int, splits: Int, BLOCK_N: tl.constexpr) -> Int:
    """Tokens per split. It is computed on the device, so one CUDA graph serves every length."""
    return tl.maximum(tl.cdiv(length, splits * BLOCK_N), 1) * BLOCK_N


@triton.jit(do_not_specialize=["table_stride", "window"])
def split_kernel(
    partials: Ptr, lses: Ptr, q: Ptr, q_row: Int, q_head: Int,
    k: Ptr, k_row: Int, k_head: Int, v: Ptr, v_row: Int, v_head: Int,
    keys: Ptr, values: Ptr, k_scale: Float | None, v_scale: Float | None,
    block_tables: Ptr, table_stride: Int, positions: Ptr, window: Int | None,
    q_gain: Ptr, k_gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, v_eps: Float | None,
    scale: Float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, ROTARY_SCALE: tl.constexpr, HADAMARD: tl.constexpr,
    GROWTH: tl.constexpr, PERIOD: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence, KV head x tile of its query heads, split).

    The programs of the last split also write the new token to the cache. If a KV head has several
    tiles of query heads, each of them writes the same values.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1) // TILES, tl.program_id(2)
    position = tl.load(positions + row)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    size = _split_size(_attended(position + 1, window), tl.num_programs(2), BLOCK_N)
    begin = split * size
    if window is not None:
        begin += window_start(position, window)
    if begin > position:  # The split is empty, or the row is padding.
        return
    end = tl.minimum(begin + size, position + 1)
    block_table = block_tables + row * table_stride

    in_group = tl.program_id(1) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    head, mask = kv_head * GROUP + in_group, in_group < GROUP
    queries = norm_and_rotate(
        q + row * q_row + head[:, None] * q_head, mask[:, None],
        q_gain, eps, offset, frequencies, position, DIM, PAIRS, ROTARY_SCALE, BLOCK_D,
    )  # fmt: skip
    queries = grow_queries(queries, position, GROWTH, PERIOD)
    if HADAMARD:
        queries = hadamard(queries)
    if end > position:
        write_kv(
            keys, values, k_scale, v_scale, block_table, position, kv_head,
            k + row * k_row + kv_head * k_head, v + row * v_row + kv_head * v_head,
            k_gain, eps, offset, frequencies, v_eps,
            KV_HEADS, PAGE, DIM, PAIRS, ROTARY_SCALE, HADAMARD, BLOCK_D,
        )  # fmt: skip
        tl.debug_barrier()  # Other threads of this program read the new token from the cache.
    # The whole split lies inside the window, so it needs no mask for that.
    y, lse = online_softmax(
        queries.to(q.dtype.element_ty), end - 1, None, keys, values, k_scale, v_scale,
        block_table, begin, end, kv_head, scale, KV_HEADS, PAGE, DIM, BLOCK_N,
    )  # fmt: skip

    d = tl.arange(0, BLOCK_D)[None, :]
    partial = (row * HEADS + head) * tl.num_programs(2) + split
    tl.store(partials + partial[:, None] * DIM + d, y, mask[:, None] & (d < DIM))
    tl.store(lses + partial, lse, mask)


@triton.jit(do_not_specialize=["window"])
def merge_kernel(
    out: Ptr, partials: Ptr, lses: Ptr, gate: Ptr, gate_row: Int, gate_head: Int, positions: Ptr,
    window: Int | None, sinks: Ptr,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge a head's partial outputs, weighted by their LSEs, and apply the gate.

    Grid: (sequence, head). The splits know nothing of a sink, so it counts once, here.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = _attended(tl.load(positions + row) + 1, window)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    index = row * tl.num_programs(1) + head
    split, d = tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    used = split * _split_size(length, SPLITS, BLOCK_N) < length
    partial = index * SPLITS + split
    y = tl.load(
        partials + partial[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :], 0
    )
    # A padded row uses no split. With a finite default its output is zero; -inf would give NaN.
    lse = tl.load(lses + partial, used, -1e30)
    largest = tl.max(lse)
    weights = tl.exp2(lse - largest)
    merged = tl.sum(y * weights[:, None], 0) / tl.sum(weights)
    if sinks is not None:
        merged *= share_beside_sink(largest + tl.log2(tl.sum(weights)), sinks + head)
    merged = apply_gate(
        merged, gate, row * gate_row + head * gate_head + d, (d < DIM) & (length > 0)
    )
    tl.store(out + index * DIM + d, merged, d < DIM)
