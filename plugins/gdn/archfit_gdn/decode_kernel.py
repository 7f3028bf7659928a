"""The whole decode step in one launch: the state is read once and written once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_gdn.formulas import GATES, Float, Int, Ptr, Tile, gated_norm, log_decay, silu, unit


@triton.jit
def _convolve(
    raw: Ptr, ring: Ptr, taps: Ptr, channel: Tile, live: Tile, position: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """The convolved channels after their SiLU, and the raw ones that the ring is to keep."""
    current = tl.load(raw + channel, live, 0)
    total = current.to(tl.float32) * tl.load(taps + (TAPS - 1) * CHANNELS + channel, live, 0)
    for back in tl.static_range(1, TAPS):
        place = (position + TAPS - back) % TAPS
        past = tl.load(ring + place * CHANNELS + channel, live & (position >= back), 0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, live, 0)
        total += past.to(tl.float32) * tap
    return silu(total), current


@triton.jit(do_not_specialize=GATES)
def decode_kernel(
    out: Ptr, qkv: Ptr, qkv_stride: Int, z: Ptr, z_stride: Int,
    b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    rings: Ptr, memories: Ptr, slots: Ptr, starts: Ptr,
    taps: Ptr, a_log: Ptr, dt_bias: Ptr, gain: Ptr, eps: Float,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x value head). A program has a whole head, as the gated norm needs it."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    sequence, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    slot = tl.load(slots + sequence).to(tl.int64)
    position = tl.load(starts + sequence)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    real = slot >= 0  # padding reads zeros, writes no state, and so puts out zeros
    raw = qkv + sequence * qkv_stride
    ring = rings + slot * TAPS * CHANNELS
    newest = ring + position % TAPS * CHANNELS
    memory = memories + (slot * HV + head) * DV * DK

    dk = tl.arange(0, BLOCK_K)
    in_key = (dk < DK) & real
    i = tl.arange(0, ROWS)
    cells = memory + i[:, None] * DK + dk[None, :]
    state = tl.load(cells, (i < DV)[:, None] & in_key[None, :] & (position > 0), 0)

    q_channel = head // (HV // HK) * DK + dk
    k_channel = q_channel + HK * DK
    q, raw_q = _convolve(raw, ring, taps, q_channel, in_key, position, CHANNELS, TAPS)
    k, raw_k = _convolve(raw, ring, taps, k_channel, in_key, position, CHANNELS, TAPS)
    decay = tl.exp(
        log_decay(tl.load(a + sequence * a_stride + head, real, 0), head, a_log, dt_bias)
    )
    beta = tl.sigmoid(tl.load(b + sequence * b_stride + head, real, 0).to(tl.float32))
    block = tl.arange(0, BLOCK_V // ROWS)[:, None]
    dv = block * ROWS + i[None, :]  # the head's value axis, one block of rows to a line
    in_value = (dv < DV) & real
    v_channel = 2 * HK * DK + head * DV + dv
    v, raw_v = _convolve(raw, ring, taps, v_channel, in_value, position, CHANNELS, TAPS)
    gates = tl.load(z + sequence * z_stride + head * DV + dv, in_value, 0)
    gains = tl.load(gain + dv, in_value, 0)
    q, k = unit(q) * DK**-0.5, unit(k)

    read = tl.zeros_like(v)
    for j in tl.static_range(BLOCK_V // ROWS):
        current = state * decay
        if (j + 1) * ROWS < BLOCK_V:  # fetch the next rows ahead of this block's store
            ahead = ((j + 1) * ROWS + i < DV)[:, None] & in_key[None, :] & (position > 0)
            state = tl.load(cells + (j + 1) * ROWS * DK, ahead, 0)
        surprise = tl.sum(tl.where(block == j, v, 0), 0) - tl.sum(current * k[None, :], 1)
        current += (beta * surprise)[:, None] * k[None, :]
        tl.store(cells + j * ROWS * DK, current, (j * ROWS + i < DV)[:, None] & in_key[None, :])
        read = tl.where(block == j, tl.sum(current * q[None, :], 1)[None, :], read)

    y = gated_norm(read, tl.sum(read * read) / DV, gates, gains, eps)
    tl.store(out + (sequence * HV + head) * DV + dv, y, dv < DV)
    tl.store(newest + v_channel, raw_v, in_value)
    if head % (HV // HK) == 0:
        tl.store(newest + q_channel, raw_q, in_key)
        tl.store(newest + k_channel, raw_k, in_key)
