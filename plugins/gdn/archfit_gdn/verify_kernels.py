"""A step with drafts in three launches, and the kernel that commits what it recorded.

Rows of a head's state do not depend on each other, so a warp takes a few of them through the whole
step, and waits for no other warp. What the rows have in common is done once, before and after.
Between the launches, `mixed` has the convolved rows and `gates` each head's decay and beta, as
float32 [rows, channels] and [rows, heads, 2]. A sequence has `count` rows, and at most TOKENS.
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


@triton.jit(do_not_specialize=["count", *GATES])
def prepare_drafts_kernel(
    mixed: Ptr, gates: Ptr, qkv: Ptr, qkv_stride: Int, b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    conv_states: Ptr, slots: Ptr, starts: Ptr, count: Int, taps: Ptr, a_log: Ptr, dt_bias: Ptr,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence, head of q, k or v)."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    sequence, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, start = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence)
    if PDL:  # In this order, so that the next launch can fold the kept updates without waiting.
        gdc_wait()
        gdc_launch_dependents()
    if slot < 0:
        return

    head, is_value = part - 2 * HK, part >= 2 * HK
    t = tl.arange(0, TOKENS)[:, None]
    # Every load has the whole tile's shape. Else the taps get a layout of their own, and each waits
    # at a barrier for the one before.
    i = tl.arange(0, BLOCK)[None, :].broadcast_to(TOKENS, BLOCK)
    channel = tl.where(is_value, 2 * HK * DK + head * DV, part * DK) + i
    live, row = i < tl.where(is_value, DV, DK), sequence * count + t
    raw_decay = tl.load(a + row * a_stride + head, is_value & (t < count), 0)
    raw_beta = tl.load(b + row * b_stride + head, is_value & (t < count), 0)
    raw = qkv + sequence * count * qkv_stride + channel
    ring = conv_states + slot * RING * CHANNELS + channel
    inputs = tl.load(raw + t * qkv_stride, live & (t < count))
    y = convolve(raw, qkv_stride, ring, taps, channel, live, t, count, start, CHANNELS, TAPS, RING)
    if is_value:
        own = gates + (row * HV + head) * 2
        tl.store(own, tl.exp(log_decay(raw_decay, head, a_log, dt_bias)), t < count)
        tl.store(own + 1, tl.sigmoid(raw_beta.to(tl.float32)), t < count)
    else:
        y = l2_norm(y) * tl.where(part < HK, DK**-0.5, 1.0)
    tl.store(mixed + row * CHANNELS + channel, y, live & (t < count))
    # The tokens go to places of the ring that no program of this step reads.
    tl.store(ring + (start + t) % RING * CHANNELS, inputs, live & (t < count))


@triton.jit
def _multiply(state: Tile, vector: Tile) -> Tile:
    return tl.sum(tl.sum(state * vector[:, None, :], 0), 1)


@triton.jit
def _fold(
    head_state: Ptr, keys: Ptr, values: Ptr, decays: Ptr, kept: Int, block: Int,
    DK: tl.constexpr, DV: tl.constexpr, DRAFT_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Apply a head's kept updates to a block of its rows. Return it, its columns and its rows.

    The block is [line, row, 32], with a row cut into cache lines. A sum along a row then crosses
    only the 8 lanes of a line. The pointers have two axes, because Triton's versions spread three
    over the lanes differently.
    """
    LINE: tl.constexpr = min(BLOCK_K, 32)
    LINES: tl.constexpr = BLOCK_K // LINE
    i, lane = tl.arange(0, LINES * ROWS)[:, None], tl.arange(0, LINE)[None, :]
    row, column = block * ROWS + i % ROWS, i // ROWS * LINE + lane
    cells, exist = head_state + (row * DK + column), (row < DV) & (column < DK)
    dk, dv = tl.arange(0, LINES)[:, None] * LINE + lane, block * ROWS + tl.arange(0, ROWS)
    state = tl.load(cells, exist, 0).reshape(LINES, ROWS, LINE)
    # All the loads are under way at once, where a loop would wait for memory at every update.
    updates = ()  # type: tuple[tuple[Tile, Tile, Tile], ...]
    for j in tl.static_range(DRAFT_ROWS):
        key = tl.load(keys + j * DK + dk, (j < kept) & (dk < DK), 0)
        value = tl.load(values + j * DV + dv, (j < kept) & (dv < DV), 0)
        updates += ((tl.load(decays + j), value, key),)
    for j in tl.static_range(DRAFT_ROWS):
        if j < kept:
            decay, value, key = updates[j]
            state = state * decay + value[None, :, None] * key[:, None, :]
    tl.store(cells, state.reshape(cells.shape), exist & (kept > 0))
    return state, dk, dv


@triton.jit
def _load_token(
    q: Ptr, v: Ptr, gates: Ptr, t: Int, count: Int, dk: Tile, dv: Tile,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
) -> tuple[Tile, Tile, Tile, Float, Float]:  # fmt: skip
    """Return a token's q, k, v, decay and beta. Past the last token, return the last."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    t = tl.minimum(t, count - 1)
    return (
        tl.load(q + t * CHANNELS + dk, dk < DK, 0),
        tl.load(q + t * CHANNELS + HK * DK + dk, dk < DK, 0),
        tl.load(v + t * CHANNELS + dv, dv < DV, 0),
        tl.load(gates + t * HV * 2),
        tl.load(gates + t * HV * 2 + 1),
    )


@triton.jit(do_not_specialize=["count"])
def verify_kernel(
    mixed: Ptr, gates: Ptr, states: Ptr, keys: Ptr, values: Ptr, decays: Ptr, all_kept: Ptr,
    slots: Ptr, count: Int,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    DRAFT_ROWS: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (block of the state's rows, value head, sequence). It replaces v with the result."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, kept = tl.load(slots + sequence).to(tl.int64), tl.load(all_kept + sequence)
    if PDL:
        gdc_launch_dependents()
    if slot < 0:
        if PDL:  # The next launch relies on this one to end after the one before.
            gdc_wait()
        return

    first = (sequence * HV + head) * DRAFT_ROWS
    values += first * DV
    state, dk, dv = _fold(
        states + (slot * HV + head) * DV * DK, keys + first * DK, values, decays + first, kept,
        tl.program_id(0), DK, DV, DRAFT_ROWS, BLOCK_K, ROWS,
    )  # fmt: skip
    if PDL:
        gdc_wait()
    tl.debug_barrier()  # Every thread has now read the values that are replaced below.

    q = mixed + sequence * count * CHANNELS + head // (HV // HK) * DK
    v = mixed + sequence * count * CHANNELS + 2 * HK * DK + head * DV
    gates += (sequence * count * HV + head) * 2
    token = _load_token(q, v, gates, 0, count, dk, dv, HK, HV, DK, DV)
    for t in range(count):
        query, key, value, decay, beta = token  # The next one loads while this one runs.
        token = _load_token(q, v, gates, t + 1, count, dk, dv, HK, HV, DK, DV)
        state *= decay
        delta = beta * (value - _multiply(state, key))
        state += delta[None, :, None] * key[:, None, :]
        tl.store(values + t * DV + dv, delta, dv < DV)
        tl.store(v + t * CHANNELS + dv, _multiply(state, query), dv < DV)


@triton.jit(do_not_specialize=["count"])
def finish_drafts_kernel(
    out: Ptr, mixed: Ptr, gates: Ptr, z: Ptr, z_stride: Int, keys: Ptr, decays: Ptr,
    slots: Ptr, count: Int, gain: Ptr, eps: Float,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    DRAFT_ROWS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence, value head). The gated norm, and the keys and decays of the new updates.

    Those cannot be recorded earlier, since all rows of a state need the ones that they replace.
    """
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    real = tl.load(slots + sequence) >= 0  # Padding reads zeros, and so outputs zeros.
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    t, i = tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    row, live = sequence * count + t, real & (t < count)
    key = tl.load(mixed + row * CHANNELS + (HK + head // (HV // HK)) * DK + i, live & (i < DK))
    decay = tl.load(gates + (row * HV + head) * 2, live)
    x = tl.load(mixed + row * CHANNELS + 2 * HK * DK + head * DV + i, live & (i < DV), 0)
    gate = tl.load(z + row * z_stride + head * DV + i, live & (i < DV), 0)
    gains = tl.load(gain + i, live & (i < DV), 0)
    y = gated_norm(x, tl.sum(x * x, 1, keep_dims=True) / DV, gate, gains, eps)
    tl.store(out + (row * HV + head) * DV + i, y, (t < count) & (i < DV))
    update = (sequence * HV + head) * DRAFT_ROWS + t
    tl.store(keys + update * DK + i, key, live & (i < DK))
    tl.store(decays + update, decay, live)


@triton.jit
def commit_kernel(
    states: Ptr, keys: Ptr, values: Ptr, decays: Ptr, all_kept: Ptr, slots: Ptr,
    HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, DRAFT_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (block of the state's rows, value head, sequence)."""
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, kept = tl.load(slots + sequence).to(tl.int64), tl.load(all_kept + sequence)
    if (slot >= 0) & (kept > 0):
        first = (sequence * HV + head) * DRAFT_ROWS
        _fold(
            states + (slot * HV + head) * DV * DK, keys + first * DK, values + first * DV,
            decays + first, kept, tl.program_id(0), DK, DV, DRAFT_ROWS, BLOCK_K, ROWS,
        )  # fmt: skip
