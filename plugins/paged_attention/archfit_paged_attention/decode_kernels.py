"""Split-KV decode, for sequences with one new token, or with that and a few drafts.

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
    grow_queries,
    hadamard,
    merge_partials,
    norm_and_rotate,
    online_softmax,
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


@triton.jit(do_not_specialize=["block_tables", "table_stride", "positions", "window"])
def split_kernel(
    partials: Ptr, lses: Ptr, q: Ptr, q_row: Int, q_head: Int,
    k: Ptr, k_row: Int, k_head: Int, v: Ptr, v_row: Int, v_head: Int,
    keys: Ptr, values: Ptr, k_scale: Float | None, v_scale: Float | None,
    block_tables: Ptr, table_stride: Int, positions: Ptr, window: Int | None,
    q_gain: Ptr, k_gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, v_eps: Float | None,
    scale: Float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, ROTARY_SCALE: tl.constexpr, HADAMARD: tl.constexpr,
    GROWTH: tl.constexpr, PERIOD: tl.constexpr, ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x tile of queries, KV head, split). A query is one head of one row.

    The splits divide what a sequence's first row attends to, and the last one also gets the drafts.
    Its programs write the new tokens to the cache. If a KV head has several tiles, each of them
    writes the same values.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (ROWS * GROUP + BLOCK_M - 1) // BLOCK_M
    sequence, kv_head = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(1)
    first_row, split = sequence * ROWS, tl.program_id(2)
    start = tl.load(positions + first_row)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    size = _split_size(_attended(start + 1, window), tl.num_programs(2), BLOCK_N)
    begin = split * size
    if window is not None:
        begin += window_start(start, window)
    if begin > start:  # The split is empty, or the sequence is padding.
        return
    end = tl.minimum(begin + size, start + 1)
    block_table = block_tables + sequence * table_stride

    query = tl.program_id(0) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    mask = query < ROWS * GROUP
    # With one row these are scalars, so that all the queries share their sines and cosines.
    token = 0 if ROWS == 1 else tl.minimum(query // GROUP, ROWS - 1)
    row, position, head = first_row + token, start + token, (kv_head - token) * GROUP + query
    queries = norm_and_rotate(
        q + row * q_row + head * q_head, mask,
        q_gain, eps, offset, frequencies, position, DIM, PAIRS, ROTARY_SCALE, BLOCK_D,
    )  # fmt: skip
    queries = grow_queries(queries, position, GROWTH, PERIOD)
    if HADAMARD:
        queries = hadamard(queries)
    if end > start:
        # What pads the rows to a power of two writes the last one again.
        new = 0 if ROWS == 1 else tl.minimum(tl.arange(0, BLOCK_ROWS), ROWS - 1)[:, None]
        write_kv(
            keys, values, k_scale, v_scale, block_table, start + new, kv_head,
            k + (first_row + new) * k_row + kv_head * k_head,
            v + (first_row + new) * v_row + kv_head * v_head,
            k_gain, eps, offset, frequencies, v_eps,
            KV_HEADS, PAGE, DIM, PAIRS, ROTARY_SCALE, HADAMARD, BLOCK_D, DRAFTS=ROWS > 1,
        )  # fmt: skip
        tl.debug_barrier()  # Other threads of this program read the new tokens from the cache.
        end += ROWS - 1
    # The whole split lies inside the first row's window, so only drafts need a mask for that. Their
    # windows begin less than BLOCK_N tokens later, so none of them misses a whole split.
    y, lse = online_softmax(
        queries.to(q.dtype.element_ty), end - 1 if ROWS == 1 else position,
        None if ROWS == 1 else window, keys, values, k_scale, v_scale,
        block_table, begin, end, kv_head, scale, KV_HEADS, PAGE, DIM, BLOCK_N,
    )  # fmt: skip

    d = tl.arange(0, BLOCK_D)[None, :]
    partial = (row * HEADS + head) * tl.num_programs(2) + split
    tl.store(partials + partial * DIM + d, y, mask & (d < DIM))
    tl.store(lses + partial, lse[:, None], mask)


@triton.jit(do_not_specialize=["positions", "window"])
def merge_kernel(
    out: Ptr, partials: Ptr, lses: Ptr, gate: Ptr, gate_row: Int, gate_head: Int, positions: Ptr,
    window: Int | None, sinks: Ptr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (row, head). Only the splits that are not empty have stored anything."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = _attended(tl.load(positions + row // ROWS * ROWS) + 1, window)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    index, split = row * tl.num_programs(1) + head, tl.arange(0, SPLITS)
    merge_partials(
        out + index * DIM, partials, lses, index * SPLITS + split,
        split * _split_size(length, SPLITS, BLOCK_N) < length,
        gate, row * gate_row + head * gate_head, length > 0, sinks, head, DIM, BLOCK_D,
    )  # fmt: skip
