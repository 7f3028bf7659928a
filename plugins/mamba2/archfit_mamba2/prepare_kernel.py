"""The part of prefill that needs no state, for all chunks at once: the convolution and the steps.

`steps` is float32 [H, rows, 2]: each token's dt, and the sum of the base-2 log decays from the
start of its chunk up to the token.
"""

import triton
import triton.language as tl

from archfit_mamba2.formulas import RAW_DT, Int, Ptr, Tile, log2_decay, silu, time_step

_FORGOTTEN = tl.constexpr(-32.0)
"""The floor of one token's log decay, at which nothing of the state is left that float32 shows.

The scan subtracts sums of these. Without a floor, one huge step would round away the small ones
that follow it.
"""

_HEADS = tl.constexpr(16)
"""Heads per program that writes steps."""


@triton.jit
def _convolve(
    convolved: Ptr, raw: Ptr, stride: Int, ring: Ptr, conv: Ptr,
    t: Tile, channel: Tile, start: Int, count: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, LEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve a sequence's tokens `t`. Only the chunk that `LEADS` reaches back into the ring."""
    live = channel < CHANNELS
    total = tl.load(conv + TAPS * CHANNELS + channel, live, 0).to(tl.float32)
    for back in tl.static_range(TAPS):
        s = t - back
        value = tl.load(raw + s.to(tl.int64) * stride + channel, live & (s >= 0) & (t < count), 0)
        if LEADS and back > 0:
            kept = live & (s < 0) & (start + s >= 0)
            value += tl.load(ring + (start + s + RING) % RING * CHANNELS + channel, kept, 0)
        tap = tl.load(conv + (TAPS - 1 - back) * CHANNELS + channel, live, 0)
        total = total + value.to(tl.float32) * tap
    tl.store(convolved + t.to(tl.int64) * CHANNELS + channel, silu(total), live & (t < count))

    if LEADS:  # No other program reads these channels of the ring, so this one updates them.
        tl.debug_barrier()
        last = count - 1 - t
        keep = live & (t < TAPS) & (last >= 0)
        newest = tl.load(raw + last.to(tl.int64) * stride + channel, keep)
        tl.store(ring + (start + last) % RING * CHANNELS + channel, newest, keep)


@triton.jit(do_not_specialize=["rows", "first", *RAW_DT])
def prepare_kernel(
    convolved: Ptr, steps: Ptr, rows: Int, xbc: Ptr, xbc_stride: Int, raw_dt: Ptr, dt_stride: Int,
    rings: Ptr, offsets: Ptr, slots: Ptr, starts: Ptr, first: Int, conv: Ptr, scalars: Ptr,
    CHANNELS: tl.constexpr, H: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (chunk x block of channels, sequence from `first` on)."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    chunk, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    sequence = first + tl.program_id(1)
    begin = tl.load(offsets + sequence).to(tl.int64)
    count = tl.load(offsets + sequence + 1) - begin.to(tl.int32)
    if chunk * CHUNK >= count:
        return
    t = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
    channel = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    out, raw = convolved + begin * CHANNELS, xbc + begin * xbc_stride
    ring = rings + tl.load(slots + sequence).to(tl.int64) * RING * CHANNELS
    start = tl.load(starts + sequence)
    arguments = (out, raw, xbc_stride, ring, conv, t, channel, start, count)
    if chunk == 0:
        _convolve(*arguments, CHANNELS, TAPS, RING, True)
    else:
        _convolve(*arguments, CHANNELS, TAPS, RING, False)

    for done in range(block * _HEADS, H, BLOCKS * _HEADS):  # The first few blocks share the heads.
        heads = done + tl.arange(0, _HEADS)[None, :]
        head, live = tl.minimum(heads, H - 1), (heads < H) & (t < count)
        dt = time_step(tl.load(raw_dt + (begin + t) * dt_stride + heads, live, 0), scalars, head)
        decays = tl.cumsum(tl.maximum(log2_decay(dt, scalars, head, H), _FORGOTTEN), 0)
        pairs = steps + 2 * (heads * rows + begin + t)
        tl.store(pairs[:, :, None] + tl.arange(0, 2), tl.join(dt, decays), live[:, :, None])
