"""The decode step up to the norm, in one launch: the state is read once and written once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_mamba2.formulas import RAW_DT, Int, Ptr, Tile, load_skip, log2_decay, silu, time_step


@triton.jit
def _convolve(
    raw: Ptr, ring: Ptr, conv: Ptr, channel: Tile, live: Tile, position: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Return the channels after convolution and SiLU, and the raw ones for the ring."""
    current = tl.load(raw + channel, live, 0)
    total = tl.load(conv + TAPS * CHANNELS + channel, live, 0).to(tl.float32)
    total += current.to(tl.float32) * tl.load(conv + (TAPS - 1) * CHANNELS + channel, live, 0)
    for back in tl.static_range(1, TAPS):
        place = (position + TAPS - back) % TAPS
        past = tl.load(ring + place * CHANNELS + channel, live & (position >= back), 0)
        tap = tl.load(conv + (TAPS - 1 - back) * CHANNELS + channel, live, 0)
        total += past.to(tl.float32) * tap
    return silu(total), current


@triton.jit(do_not_specialize=RAW_DT)
def decode_kernel(
    y: Ptr, xbc: Ptr, xbc_stride: Int, raw_dt: Ptr, dt_stride: Int,
    rings: Ptr, states: Ptr, slots: Ptr, starts: Ptr, conv: Ptr, scalars: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x head x block of the state's rows)."""
    CHANNELS: tl.constexpr = H * P + 2 * G * N
    BLOCKS: tl.constexpr = (P + ROWS - 1) // ROWS
    block, head = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS % H
    sequence = (tl.program_id(0) // (BLOCKS * H)).to(tl.int64)
    slot = tl.load(slots + sequence).to(tl.int64)
    position = tl.load(starts + sequence)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    if slot < 0:  # The norm writes the zeros of padded rows.
        return

    # The tile is [line, row, 32], with a row cut into cache lines. A thread then holds much of a
    # few rows, and not a little of many, each of which costs it a convolution and a sum over lanes.
    # Its pointers have two axes, because Triton's versions spread three over the lanes differently.
    LINES: tl.constexpr = BLOCK_N // 32
    k, lane = tl.arange(0, LINES * ROWS)[:, None], tl.arange(0, 32)[None, :]
    row, column = block * ROWS + k % ROWS, k // ROWS * 32 + lane
    cells = states + (slot * H + head) * P * N + (row * N + column)
    in_state = (row < P) & (column < N)
    state = tl.load(cells, in_state & (position > 0), 0).reshape(LINES, ROWS, 32)

    n, p = tl.arange(0, LINES)[:, None] * 32 + lane, block * ROWS + tl.arange(0, ROWS)
    raw, ring = xbc + sequence * xbc_stride, rings + slot * TAPS * CHANNELS
    x_channel, b_channel = head * P + p, H * P + head // (H // G) * N + n
    c_channel = b_channel + G * N
    x, raw_x = _convolve(raw, ring, conv, x_channel, p < P, position, CHANNELS, TAPS)
    b, raw_b = _convolve(raw, ring, conv, b_channel, n < N, position, CHANNELS, TAPS)
    c, raw_c = _convolve(raw, ring, conv, c_channel, n < N, position, CHANNELS, TAPS)
    dt = time_step(tl.load(raw_dt + sequence * dt_stride + head), scalars, head)
    decay, skip = tl.exp2(log2_decay(dt, scalars, head, H)), load_skip(scalars, head, H)

    state = state * decay + (dt * x)[None, :, None] * b[:, None, :]
    tl.store(cells, state.reshape(LINES * ROWS, 32), in_state)
    result = tl.sum(tl.sum(state * c[:, None, :], 0), 1) + skip * x
    tl.store(y + sequence * H * P + x_channel, result, p < P)

    newest = ring + position % TAPS * CHANNELS  # No program of this step reads that place.
    tl.store(newest + x_channel, raw_x, p < P)
    if head % (H // G) == 0 and block == 0:
        tl.store(newest + b_channel, raw_b, n < N)
        tl.store(newest + c_channel, raw_c, n < N)
