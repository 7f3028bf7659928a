"""One token per sequence: programs attend to parts of a context, and a second launch joins them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_paged_attention.steps import (
    Float,
    Int,
    Ptr,
    append,
    gated,
    norm_and_rotate,
    sweep,
    window_start,
)


@triton.jit
def _attended(length: Int, window: Int | None) -> Int:
    """How many tokens of a context its last token attends to."""
    if window is not None:
        length = tl.minimum(length, window)
    return length


@triton.jit
def _part_size(length: Int, splits: Int, BLOCK_N: tl.constexpr) -> Int:
    """From the length on the device, so that one captured launch serves every context."""
    return tl.maximum(tl.cdiv(length, splits * BLOCK_N), 1) * BLOCK_N


@triton.jit(do_not_specialize=["table_stride", "window"])
def split_kernel(
    parts: Ptr, masses: Ptr, q: Ptr, q_row: Int, q_head: Int,
    k: Ptr, k_row: Int, k_head: Int, v: Ptr, v_row: Int, v_head: Int,
    keys: Ptr, values: Ptr, table: Ptr, table_stride: Int, positions: Ptr, window: Int | None,
    q_gain: Ptr, k_gain: Ptr, eps: Float, offset: Float, frequencies: Ptr, scale: Float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence, KV head x tile of its query heads, part).

    A program whose part ends with the new token writes it. Those of one KV head write the same.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1) // TILES, tl.program_id(2)
    position = tl.load(positions + row)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    size = _part_size(_attended(position + 1, window), tl.num_programs(2), BLOCK_N)
    begin = split * size
    if window is not None:
        begin += window_start(position, window)
    if begin > position:  # an empty part, or padding
        return
    end = tl.minimum(begin + size, position + 1)
    pages = table + row * table_stride

    member = tl.program_id(1) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    head, live = kv_head * GROUP + member, member < GROUP
    queries = norm_and_rotate(
        q + row * q_row + head[:, None] * q_head, live[:, None],
        q_gain, eps, offset, frequencies, position, DIM, PAIRS, BLOCK_D,
    ).to(keys.dtype.element_ty)  # fmt: skip
    if end > position:
        append(
            keys, values, pages, position, kv_head,
            k + row * k_row + kv_head * k_head, v + row * v_row + kv_head * v_head,
            k_gain, eps, offset, frequencies, KV_HEADS, PAGE, DIM, PAIRS, BLOCK_D,
        )  # fmt: skip
        tl.debug_barrier()  # other threads read what these have written
    # The whole split lies inside the window, so it needs no mask for that.
    y, mass = sweep(
        queries, end - 1, None, keys, values, pages, begin, end, kv_head, scale,
        KV_HEADS, PAGE, DIM, BLOCK_N,
    )  # fmt: skip

    d = tl.arange(0, BLOCK_D)[None, :]
    part = (row * HEADS + head) * tl.num_programs(2) + split
    tl.store(parts + part[:, None] * DIM + d, y, live[:, None] & (d < DIM))
    tl.store(masses + part, mass, live)


@triton.jit(do_not_specialize=["window"])
def join_kernel(
    out: Ptr, parts: Ptr, masses: Ptr, gate: Ptr, gate_row: Int, gate_head: Int, positions: Ptr,
    window: Int | None,
    SPLITS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh a head's parts by their softmax masses. Grid: (sequence, head)."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = _attended(tl.load(positions + row) + 1, window)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    index = row * tl.num_programs(1) + head
    split, d = tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    used = split * _part_size(length, SPLITS, BLOCK_N) < length
    part = index * SPLITS + split
    y = tl.load(parts + part[:, None] * DIM + d[None, :], used[:, None] & (d < DIM)[None, :], 0)
    # A finite floor keeps padding, which uses no part, at zero instead of NaN.
    mass = tl.load(masses + part, used, -1e30)
    shares = tl.exp2(mass - tl.max(mass))
    joined = tl.sum(y * shares[:, None], 0) / tl.sum(shares)
    joined = gated(joined, gate, row * gate_row + head * gate_head + d, (d < DIM) & (length > 0))
    tl.store(out + index * DIM + d, joined, d < DIM)
