"""A step with drafts in one launch, and the kernel that commits what it recorded.

The state is read once, takes the updates that were kept from the last step, and is written once.
The new tokens then run on the copy in registers, and record their own updates.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_gdn.formulas import (
    GATES,
    Float,
    Int,
    Ptr,
    Tile,
    convolve,
    gated_norm,
    l2_norm,
    log_decay,
)


@triton.jit
def _fold(
    head_state: Ptr, keys: Ptr, values: Ptr, decays: Ptr, kept: Int, dk: Tile, dv: Tile,
    DK: tl.constexpr, DV: tl.constexpr,
) -> Tile:  # fmt: skip
    """Apply a head's kept updates to the rows `dv` of its state, and return those rows."""
    cells, exist = head_state + dv[:, None] * DK + dk[None, :], (dv < DV)[:, None] & (dk < DK)
    state = tl.load(cells, exist, 0)
    for j in range(kept):
        key, value = (
            tl.load(keys + j * DK + dk, dk < DK, 0),
            tl.load(values + j * DV + dv, dv < DV, 0),
        )
        state = state * tl.load(decays + j) + value[:, None] * key[None, :]
    tl.store(cells, state, exist & (kept > 0))
    return state


@triton.jit
def _convolve_and_save(
    rows: Ptr, stride: Int, ring: Ptr, taps: Ptr, channel: Tile, live: Tile,
    t: Tile, count: Int, start: Int, saves: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> Tile:  # fmt: skip
    """The tokens go to places of the ring that no program of this step reads."""
    raw, conv_state = rows + channel, ring + channel
    y = convolve(
        raw, stride, conv_state, taps, channel, live, t, count, start, CHANNELS, TAPS, RING
    )
    saved = live & (t < count) & saves
    tl.store(conv_state + (start + t) % RING * CHANNELS, tl.load(raw + t * stride, saved), saved)
    return y


@triton.jit
def _pick(by_token: Tile, wanted: Tile) -> Tile:
    return tl.sum(tl.where(wanted, by_token, 0), 0)


@triton.jit(do_not_specialize=["count", *GATES])
def verify_kernel(
    out: Ptr, qkv: Ptr, qkv_stride: Int, z: Ptr, z_stride: Int,
    b: Ptr, b_stride: Int, a: Ptr, a_stride: Int, conv_states: Ptr, states: Ptr,
    keys: Ptr, values: Ptr, decays: Ptr, all_kept: Ptr, slots: Ptr, starts: Ptr, count: Int,
    taps: Ptr, a_log: Ptr, dt_bias: Ptr, gain: Ptr, eps: Float,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, DRAFT_ROWS: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x value head). Each sequence has `count` rows, and at most TOKENS."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    sequence, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    slot = tl.load(slots + sequence).to(tl.int64)
    start, kept = tl.load(starts + sequence), tl.load(all_kept + sequence)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    token = tl.arange(0, TOKENS)
    t, row = token[:, None], sequence * count + token
    block = tl.arange(0, BLOCK_V // ROWS)[:, None, None]
    place = block * ROWS + tl.arange(0, ROWS)  # The head's value axis, as [block, 1, row].
    result, in_result = out + (row[:, None] * HV + head) * DV + place, (t < count) & (place < DV)
    if slot < 0:
        tl.store(result, 0, in_result)
        return

    rows, ring = qkv + sequence * count * qkv_stride, conv_states + slot * RING * CHANNELS
    head_state = states + (slot * HV + head) * DV * DK
    first_update = (sequence * HV + head) * DRAFT_ROWS
    keys, values, decays = (
        keys + first_update * DK,
        values + first_update * DV,
        decays + first_update,
    )

    dk = tl.arange(0, BLOCK_K)
    q_channel, in_key = head // (HV // HK) * DK + dk[None, :], dk[None, :] < DK
    saves = head % (HV // HK) == 0
    q = _convolve_and_save(
        rows, qkv_stride, ring, taps, q_channel, in_key, t, count, start, saves,
        CHANNELS, TAPS, RING,
    )  # fmt: skip
    k = _convolve_and_save(
        rows, qkv_stride, ring, taps, q_channel + HK * DK, in_key, t, count, start, saves,
        CHANNELS, TAPS, RING,
    )  # fmt: skip
    q, k = l2_norm(q) * DK**-0.5, l2_norm(k)
    raw_decay = tl.load(a + row * a_stride + head, token < count, 0)
    decay = tl.exp(log_decay(raw_decay, head, a_log, dt_bias))
    beta = tl.sigmoid(tl.load(b + row * b_stride + head, token < count, 0).to(tl.float32))

    output = tl.zeros((BLOCK_V // ROWS, TOKENS, ROWS), tl.float32)
    for nth in range(BLOCK_V // ROWS):
        dv = nth * ROWS + tl.arange(0, ROWS)
        v = _convolve_and_save(
            rows, qkv_stride, ring, taps, 2 * HK * DK + head * DV + dv[None, :], dv[None, :] < DV,
            t, count, start, True, CHANNELS, TAPS, RING,
        )  # fmt: skip
        state = _fold(head_state, keys, values, decays, kept, dk, dv, DK, DV)
        tl.debug_barrier()  # Every warp has now read the old updates of these rows.
        for j in range(count):
            key = _pick(k, t == j)[None, :]
            state *= _pick(decay, token == j)
            delta = _pick(beta, token == j) * (_pick(v, t == j) - tl.sum(state * key, 1))
            state += delta[:, None] * key
            tl.store(values + j * DV + dv, delta, dv < DV)
            read = tl.sum(state * _pick(q, t == j)[None, :], 1)
            output = tl.where((block == nth) & (t == j), read, output)
    tl.store(keys + t * DK + dk, k, (t < count) & in_key)
    tl.store(decays + token, decay, token < count)

    mean_square = tl.sum(tl.sum(output * output, 2), 0)[:, None] / DV
    gates = tl.load(z + row[:, None] * z_stride + head * DV + place, in_result, 0)
    gains = tl.load(gain + place, place < DV, 0)
    tl.store(result, gated_norm(output, mean_square, gates, gains, eps), in_result)


@triton.jit
def commit_kernel(
    states: Ptr, keys: Ptr, values: Ptr, decays: Ptr, all_kept: Ptr, slots: Ptr,
    HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, DRAFT_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (rows of the state, value head, sequence)."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, kept = tl.load(slots + sequence).to(tl.int64), tl.load(all_kept + sequence)
    if (slot >= 0) & (kept > 0):
        first = (sequence * HV + head) * DRAFT_ROWS
        dk, dv = tl.arange(0, BLOCK_K), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        _fold(
            states + (slot * HV + head) * DV * DK, keys + first * DK, values + first * DV,
            decays + first, kept, dk, dv, DK, DV,
        )  # fmt: skip
