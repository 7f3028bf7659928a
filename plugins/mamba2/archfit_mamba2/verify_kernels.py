"""The step that verifies drafts, up to the norm, and the commit of the drafts that were kept.

Both hold the state in decode's tile, and update it token by token with decode's arithmetic, so a
kept draft leaves what a decode would have left. In `Updates`, a key is B and a value is dt x.
DRAFTS is the request's `draft_rows`, and COUNT the batch's.

Loops over tokens are unrolled into tuples. All of their loads are then under way at once, where a
loop would wait for memory at every token.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_mamba2.formulas import RAW_DT, Int, Ptr, Tile, load_skip, log2_decay, silu, time_step
from archfit_mamba2.state_tile import advance, read_out, state_tile


@triton.jit
def _convolve(
    raw: Ptr, stride: Int, ring: Ptr, conv: Ptr, channel: Tile, live: Tile, start: Int,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, COUNT: tl.constexpr,
) -> tuple[Tile, ...]:  # fmt: skip
    """Return each token's channels after convolution and SiLU."""
    inputs = ()  # type: tuple[Tile, ...]
    for back in tl.static_range(TAPS - 1, 0, -1):
        place = (start + RING - back) % RING
        inputs += (tl.load(ring + place * CHANNELS + channel, live & (start >= back), 0),)
    for t in tl.static_range(COUNT):
        inputs += (tl.load(raw + t * stride + channel, live, 0),)
    weights = ()  # type: tuple[Tile, ...]
    for tap in tl.static_range(TAPS + 1):
        weights += (tl.load(conv + tap * CHANNELS + channel, live, 0).to(tl.float32),)

    convolved = ()  # type: tuple[Tile, ...]
    for t in tl.static_range(COUNT):
        total = weights[TAPS]
        for tap in tl.static_range(TAPS - 1, -1, -1):
            total += inputs[t + tap].to(tl.float32) * weights[tap]
        convolved += (silu(total),)
    return convolved


@triton.jit
def _remember(
    raw: Ptr, stride: Int, ring: Ptr, channel: Tile, live: Tile, start: Int,
    CHANNELS: tl.constexpr, RING: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the tokens' raw channels to the ring. No program of this step reads those places."""
    t = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    live = live[None, :] & (t < COUNT)
    inputs = tl.load(raw + t * stride + channel[None, :], live)
    tl.store(ring + (start + t) % RING * CHANNELS + channel[None, :], inputs, live)


@triton.jit
def _apply_kept(
    state: Tile, keys: Ptr, values: Ptr, decays: Ptr, kept: Int, n: Tile, p: Tile,
    N: tl.constexpr, P: tl.constexpr, DRAFTS: tl.constexpr,
) -> Tile:  # fmt: skip
    """The pointers are to one head's updates."""
    updates = ()  # type: tuple[tuple[Tile, Tile, Tile], ...]
    for t in tl.static_range(DRAFTS):
        key = tl.load(keys + t * N + n, (t < kept) & (n < N), 0)
        value = tl.load(values + t * P + p, (t < kept) & (p < P), 0)
        updates += ((tl.load(decays + t), value, key),)
    for t in tl.static_range(DRAFTS):
        if t < kept:
            state = advance(state, *updates[t])
    return state


@triton.jit(do_not_specialize=RAW_DT)
def verify_kernel(
    y: Ptr, xbc: Ptr, xbc_stride: Int, raw_dt: Ptr, dt_stride: Int,
    rings: Ptr, states: Ptr, slots: Ptr, starts: Ptr, conv: Ptr, scalars: Ptr,
    keys: Ptr, values: Ptr, decays: Ptr, kept_counts: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, DRAFTS: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (sequence x head).

    A program takes a whole head, because it overwrites keys that every row of the state needs.
    """
    CHANNELS: tl.constexpr = H * P + 2 * G * N
    head, sequence = tl.program_id(0) % H, (tl.program_id(0) // H).to(tl.int64)
    slot = tl.load(slots + sequence).to(tl.int64)
    start, kept = tl.load(starts + sequence), tl.load(kept_counts + sequence)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    if slot < 0:  # The norm writes the zeros of padded rows.
        return

    row, update = sequence * COUNT, (sequence * H + head) * DRAFTS
    keys, values, decays = keys + update * N, values + update * P, decays + update
    raw, ring = xbc + row * xbc_stride, rings + slot * RING * CHANNELS
    inputs, group = (raw, xbc_stride, ring), H * P + head // (H // G) * N
    for block in range((P + ROWS - 1) // ROWS):
        cells, in_state, n, p = state_tile(states, slot * H + head, block, N, P, BLOCK_N, ROWS)
        state = tl.load(cells, in_state, 0).reshape(BLOCK_N // 32, ROWS, 32)
        x = _convolve(*inputs, conv, head * P + p, p < P, start, CHANNELS, TAPS, RING, COUNT)
        b = _convolve(*inputs, conv, group + n, n < N, start, CHANNELS, TAPS, RING, COUNT)
        c = _convolve(*inputs, conv, group + G * N + n, n < N, start, CHANNELS, TAPS, RING, COUNT)
        dt = ()  # type: tuple[Tile, ...]
        for t in tl.static_range(COUNT):
            dt += (time_step(tl.load(raw_dt + (row + t) * dt_stride + head), scalars, head),)

        state = _apply_kept(state, keys, values, decays, kept, n, p, N, P, DRAFTS)
        tl.store(cells, state.reshape(cells.shape), in_state & (kept > 0))
        tl.debug_barrier()  # Every thread has now read the updates that are replaced below.

        skip, is_last = load_skip(scalars, head, H), (block + 1) * ROWS >= P
        for t in tl.static_range(COUNT):
            decay, value = tl.exp2(log2_decay(dt[t], scalars, head, H)), dt[t] * x[t]
            state = advance(state, decay, value, b[t])
            tl.store(y + ((row + t) * H + head) * P + p, read_out(state, c[t]) + skip * x[t], p < P)
            tl.store(values + t * P + p, value, p < P)
            tl.store(keys + t * N + n, b[t], is_last & (n < N))
            tl.store(decays + t, decay, is_last)
        _remember(*inputs, head * P + p, p < P, start, CHANNELS, RING, COUNT)

    if head % (H // G) == 0:
        i = tl.arange(0, BLOCK_N)
        _remember(*inputs, group + i, i < N, start, CHANNELS, RING, COUNT)
        _remember(*inputs, group + G * N + i, i < N, start, CHANNELS, RING, COUNT)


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
