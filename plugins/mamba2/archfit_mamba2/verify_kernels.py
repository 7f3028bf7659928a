"""The step that verifies drafts, up to the norm, and the commit of the drafts that were kept.

Both hold the state in decode's tile, and update it token by token with decode's arithmetic, so a
kept draft leaves what a decode would have left. In `Updates`, a key is B and a value is dt x.
DRAFTS is the request's `draft_rows`, and `count` the batch's.

The convolution has a launch of its own, which leaves float32 rows in `mixed`. Beside the state, it
would be repeated for every head of a group, and by every thread that shares a column.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_mamba2.formulas import RAW_DT, Int, Ptr, Tile, load_skip, log2_decay, silu, time_step
from archfit_mamba2.state_tile import advance, read_out, state_tile


@triton.jit(do_not_specialize=["count"])
def convolve_drafts_kernel(
    mixed: Ptr, xbc: Ptr, xbc_stride: Int, rings: Ptr, slots: Ptr, starts: Ptr, count: Int,
    conv: Ptr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
    DRAFTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence, block of channels)."""
    sequence = tl.program_id(0).to(tl.int64)
    slot, start = tl.load(slots + sequence).to(tl.int64), tl.load(starts + sequence)
    if PDL:  # In this order, so that the next launch need only wait before it reads `mixed`.
        gdc_wait()
        gdc_launch_dependents()
    if slot < 0:
        return

    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, row = channel < CHANNELS, sequence * count
    ring = rings + slot * RING * CHANNELS + channel
    inputs, weights = (), ()  # type: tuple[Tile, ...], tuple[Tile, ...]
    for back in tl.static_range(TAPS - 1, 0, -1):
        place = (start + RING - back) % RING
        inputs += (tl.load(ring + place * CHANNELS, live & (start >= back), 0),)
    for t in tl.static_range(DRAFTS):
        inputs += (tl.load(xbc + (row + t) * xbc_stride + channel, live & (t < count), 0),)
    for tap in tl.static_range(TAPS + 1):
        weights += (tl.load(conv + tap * CHANNELS + channel, live, 0).to(tl.float32),)

    for t in tl.static_range(DRAFTS):
        if t < count:
            total = weights[TAPS]
            for tap in tl.static_range(TAPS - 1, -1, -1):
                total += inputs[t + tap].to(tl.float32) * weights[tap]
            tl.store(mixed + (row + t) * CHANNELS + channel, silu(total), live)
            # No program of this step reads that place.
            tl.store(ring + (start + t) % RING * CHANNELS, inputs[t + TAPS - 1], live)


@triton.jit
def _apply_kept(
    state: Tile, keys: Ptr, values: Ptr, decays: Ptr, kept: Int, n: Tile, p: Tile,
    N: tl.constexpr, P: tl.constexpr, DRAFTS: tl.constexpr,
) -> Tile:  # fmt: skip
    """The pointers are to one head's updates.

    All the loads are under way at once, where a loop would wait for memory at every update.
    """
    updates = ()  # type: tuple[tuple[Tile, Tile, Tile], ...]
    for t in tl.static_range(DRAFTS):
        key = tl.load(keys + t * N + n, (t < kept) & (n < N), 0)
        value = tl.load(values + t * P + p, (t < kept) & (p < P), 0)
        updates += ((tl.load(decays + t), value, key),)
    for t in tl.static_range(DRAFTS):
        if t < kept:
            state = advance(state, *updates[t])
    return state


@triton.jit
def _load_token(
    mixed: Ptr, row: Int, head: Int, n: Tile, p: Tile,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Return a head's x, B and C."""
    x = mixed + row * (H * P + 2 * G * N)
    b = x + H * P + head // (H // G) * N + n
    return tl.load(x + head * P + p, p < P, 0), tl.load(b, n < N, 0), tl.load(b + G * N, n < N, 0)


@triton.jit(do_not_specialize=["count", *RAW_DT])
def verify_kernel(
    y: Ptr, mixed: Ptr, raw_dt: Ptr, dt_stride: Int, states: Ptr, slots: Ptr, count: Int,
    scalars: Ptr, keys: Ptr, values: Ptr, decays: Ptr, kept_counts: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr, DRAFTS: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x head).

    A program takes a whole head, because it overwrites keys that every row of the state needs.
    """
    head, sequence = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64)
    slot, kept = tl.load(slots + sequence).to(tl.int64), tl.load(kept_counts + sequence)
    if PDL:
        gdc_launch_dependents()
    if slot < 0:  # The norm writes the zeros of padded rows.
        if PDL:  # It relies on this launch to end after the one before.
            gdc_wait()
        return

    row, update = sequence * count, (sequence * H + head) * DRAFTS
    keys, values, decays = keys + update * N, values + update * P, decays + update
    token = tl.arange(0, triton.next_power_of_2(DRAFTS))
    raw = tl.load(raw_dt + (row + token) * dt_stride + head, token < count, 0)
    steps, skip = time_step(raw, scalars, head), load_skip(scalars, head, H)
    for block in range((P + ROWS - 1) // ROWS):
        cells, in_state, n, p = state_tile(states, slot * H + head, block, N, P, BLOCK_N, ROWS)
        state = tl.load(cells, in_state, 0).reshape(BLOCK_N // 32, ROWS, 32)
        state = _apply_kept(state, keys, values, decays, kept, n, p, N, P, DRAFTS)
        tl.debug_barrier()  # Every thread has now read what is replaced below.
        tl.store(cells, state.reshape(cells.shape), in_state & (kept > 0))
        if PDL:
            gdc_wait()

        is_last = (block + 1) * ROWS >= P
        ahead = _load_token(mixed, row, head, n, p, G, H, N, P)
        for t in range(count):
            x, b, c = ahead
            ahead = _load_token(mixed, row + tl.minimum(t + 1, count - 1), head, n, p, G, H, N, P)
            dt = tl.sum(tl.where(token == t, steps, 0))
            decay, value = tl.exp2(log2_decay(dt, scalars, head, H)), dt * x
            state = advance(state, decay, value, b)
            tl.store(y + ((row + t) * H + head) * P + p, read_out(state, c) + skip * x, p < P)
            tl.store(values + t * P + p, value, p < P)
            tl.store(keys + t * N + n, b, is_last & (n < N))
            tl.store(decays + t, decay, is_last)


@triton.jit
def commit_kernel(
    states: Ptr, slots: Ptr, keys: Ptr, values: Ptr, decays: Ptr, kept_counts: Ptr,
    H: tl.constexpr, N: tl.constexpr, P: tl.constexpr, DRAFTS: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x head, block of the state's rows)."""
    head, sequence = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64)
    slot, kept = tl.load(slots + sequence).to(tl.int64), tl.load(kept_counts + sequence)
    if slot < 0 or kept == 0:
        return
    update, block = (sequence * H + head) * DRAFTS, tl.program_id(1)
    keys, values, decays = keys + update * N, values + update * P, decays + update
    cells, in_state, n, p = state_tile(states, slot * H + head, block, N, P, BLOCK_N, ROWS)
    state = tl.load(cells, in_state, 0).reshape(BLOCK_N // 32, ROWS, 32)
    state = _apply_kept(state, keys, values, decays, kept, n, p, N, P, DRAFTS)
    tl.store(cells, state.reshape(cells.shape), in_state)
