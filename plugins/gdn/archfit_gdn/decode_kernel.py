"""The whole decode step in one launch: the state is read once and written once."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_gdn.formulas import GATES, Float, Int, Ptr, Tile, gated_norm, l2_norm, log_decay, silu


@triton.jit
def _convolve(
    raw: Ptr, conv_state: Ptr, taps: Ptr, channel: Tile, live: Tile, position: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """Return the channels after convolution and SiLU, and the raw ones for the conv state."""
    current = tl.load(raw + channel, live, 0)
    total = current.to(tl.float32) * tl.load(taps + (TAPS - 1) * CHANNELS + channel, live, 0)
    for back in tl.static_range(1, TAPS):
        place = (position + RING - back) % RING
        past = tl.load(conv_state + place * CHANNELS + channel, live & (position >= back), 0)
        tap = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channel, live, 0)
        total += past.to(tl.float32) * tap
    return silu(total), current


@triton.jit(do_not_specialize=GATES)
def decode_kernel(
    out: Ptr, qkv: Ptr, qkv_stride: Int, z: Ptr, z_stride: Int,
    b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    conv_states: Ptr, states: Ptr, slots: Ptr, starts: Ptr,
    taps: Ptr, a_log: Ptr, dt_bias: Ptr, gain: Ptr, eps: Float,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x value head). A program takes a whole head, which the gated norm needs."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    sequence, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    slot = tl.load(slots + sequence).to(tl.int64)
    position = tl.load(starts + sequence)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    real = slot >= 0  # Padding reads zeros, writes no state, and so outputs zeros.
    raw = qkv + sequence * qkv_stride
    conv_state = conv_states + slot * RING * CHANNELS
    newest = conv_state + position % RING * CHANNELS
    head_state = states + (slot * HV + head) * DV * DK

    dk = tl.arange(0, BLOCK_K)
    in_key = (dk < DK) & real
    i = tl.arange(0, ROWS)
    cells = head_state + i[:, None] * DK + dk[None, :]
    state = tl.load(cells, (i < DV)[:, None] & in_key[None, :] & (position > 0), 0)

    q_channel = head // (HV // HK) * DK + dk
    k_channel = q_channel + HK * DK
    q, raw_q = _convolve(raw, conv_state, taps, q_channel, in_key, position, CHANNELS, TAPS, RING)
    k, raw_k = _convolve(raw, conv_state, taps, k_channel, in_key, position, CHANNELS, TAPS, RING)
    decay = tl.exp(
        log_decay(tl.load(a + sequence * a_stride + head, real, 0), head, a_log, dt_bias)
    )
    beta = tl.sigmoid(tl.load(b + sequence * b_stride + head, real, 0).to(tl.float32))
    block = tl.arange(0, BLOCK_V // ROWS)[:, None]
    dv = block * ROWS + i[None, :]  # The head's value axis, as [block, row].
    in_value = (dv < DV) & real
    v_channel = 2 * HK * DK + head * DV + dv
    v, raw_v = _convolve(raw, conv_state, taps, v_channel, in_value, position, CHANNELS, TAPS, RING)
    gates = tl.load(z + sequence * z_stride + head * DV + dv, in_value, 0)
    gains = tl.load(gain + dv, in_value, 0)
    q, k = l2_norm(q) * DK**-0.5, l2_norm(k)

    output = tl.zeros_like(v)
    for j in tl.static_range(BLOCK_V // ROWS):
        current = state * decay
        if (j + 1) * ROWS < BLOCK_V:  # Prefetch the next block's rows before this block's store.
            ahead = ((j + 1) * ROWS + i < DV)[:, None] & in_key[None, :] & (position > 0)
            state = tl.load(cells + (j + 1) * ROWS * DK, ahead, 0)
        delta = tl.sum(tl.where(block == j, v, 0), 0) - tl.sum(current * k[None, :], 1)
        current += (beta * delta)[:, None] * k[None, :]
        tl.store(cells + j * ROWS * DK, current, (j * ROWS + i < DV)[:, None] & in_key[None, :])
        output = tl.where(block == j, tl.sum(current * q[None, :], 1)[None, :], output)

    y = gated_norm(output, tl.sum(output * output) / DV, gates, gains, eps)
    tl.store(out + (sequence * HV + head) * DV + dv, y, dv < DV)
    tl.store(newest + v_channel, raw_v, in_value)
    if head % (HV // HK) == 0:
        tl.store(newest + q_channel, raw_q, in_key)
        tl.store(newest + k_channel, raw_k, in_key)
