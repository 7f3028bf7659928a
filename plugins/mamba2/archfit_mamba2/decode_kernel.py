"""The decode step up to the norm, in one launch: the state is read once and written once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_mamba2.formulas import RAW_DT, Int, Ptr, Tile, load_skip, log2_decay, silu, time_step
from archfit_mamba2.state_tile import advance, read_out, state_tile


@triton.jit
def _convolve(
    raw: Ptr, ring: Ptr, conv: Ptr, channel: Tile, live: Tile, position: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Return the channels after convolution and SiLU, and the raw ones for the ring."""
    current = tl.load(raw + channel, live, 0)
    total = tl.load(conv + TAPS * CHANNELS + channel, live, 0).to(tl.float32)
    total += current.to(tl.float32) * tl.load(conv + (TAPS - 1) * CHANNELS + channel, live, 0)
    for back in tl.static_range(1, TAPS):
        place = (position + RING - back) % RING
        past = tl.load(ring + place * CHANNELS + channel, live & (position >= back), 0)
        tap = tl.load(conv + (TAPS - 1 - back) * CHANNELS + channel, live, 0)
        total += past.to(tl.float32) * tap
    return silu(total), current


@triton.jit(do_not_specialize=RAW_DT)
def decode_kernel(
    y: Ptr, xbc: Ptr, xbc_stride: Int, raw_dt: Ptr, dt_stride: Int,
    rings: Ptr, states: Ptr, slots: Ptr, starts: Ptr, conv: Ptr, scalars: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, BLOCK_N: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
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

    cells, in_state, n, p = state_tile(states, slot * H + head, block, N, P, BLOCK_N, ROWS)
    state = tl.load(cells, in_state & (position > 0), 0).reshape(BLOCK_N // 32, ROWS, 32)

    raw, ring = xbc + sequence * xbc_stride, rings + slot * RING * CHANNELS
    x_channel, b_channel = head * P + p, H * P + head // (H // G) * N + n
    c_channel = b_channel + G * N
    x, raw_x = _convolve(raw, ring, conv, x_channel, p < P, position, CHANNELS, TAPS, RING)
    b, raw_b = _convolve(raw, ring, conv, b_channel, n < N, position, CHANNELS, TAPS, RING)
    c, raw_c = _convolve(raw, ring, conv, c_channel, n < N, position, CHANNELS, TAPS, RING)
    dt = time_step(tl.load(raw_dt + sequence * dt_stride + head), scalars, head)
    decay, skip = tl.exp2(log2_decay(dt, scalars, head, H)), load_skip(scalars, head, H)

    state = advance(state, decay, dt * x, b)
    tl.store(cells, state.reshape(cells.shape), in_state)
    result = read_out(state, c) + skip * x
    tl.store(y + sequence * H * P + x_channel, result, p < P)

    newest = ring + position % RING * CHANNELS  # No program of this step reads that place.
    tl.store(newest + x_channel, raw_x, p < P)
    if head % (H // G) == 0 and block == 0:
        tl.store(newest + b_channel, raw_b, n < N)
        tl.store(newest + c_channel, raw_c, n < N)
