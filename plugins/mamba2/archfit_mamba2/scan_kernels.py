"""Prefill's recurrence: by chunks on tensor cores, or token by token where Triton uses none.

Chunks use the state space duality of Dao and Gu (2024). In a chunk with the state S before it, let
g be the running sum of the log decays, and L[i, j] = exp(g[i] - g[j]) dt[j] for j <= i, else 0:

    Y = (C B' * L) X + exp(g) C S' + D X
    S <- exp(g[last]) S + (L[last] X)' B

No exponent is above 0, so a long decay can only underflow. The rows of a head's state do not affect
each other. A program keeps some of them in registers through a whole sequence, so no state between
two chunks is ever written. Both grids are (block of rows, head, sequence from `first` on).
"""

import triton
import triton.language as tl

from archfit_mamba2.formulas import Int, Ptr, Tile, load_skip, log2_decay


@triton.jit
def _rows(offsets: Ptr, sequence: Int) -> tuple[Int, Int]:
    """Return a sequence's first row and its number of rows."""
    begin = tl.load(offsets + sequence)
    return begin.to(tl.int64), tl.load(offsets + sequence + 1) - begin


@triton.jit
def _load_state(
    states: Ptr, slots: Ptr, starts: Ptr, sequence: Int, head: Int, n: Tile, p: Tile,
    H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Return pointers into a head's state, their mask, and the values (zeros at position 0)."""
    cells = states + (tl.load(slots + sequence).to(tl.int64) * H + head) * P * N + (p * N + n)
    exist = (n < N) & (p < P)
    return cells, exist, tl.load(cells, exist & (tl.load(starts + sequence) > 0), 0)


@triton.jit
def _load_xbc(
    convolved: Ptr, offset: Tile, head: Int, n: Tile, p: Tile,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Load a head's x, B and C from the rows that begin `offset` values into `convolved`."""
    x = tl.load(convolved + head * P + (offset + p), p < P, 0)
    b = convolved + H * P + head // (H // G) * N + (offset + n)
    return x, tl.load(b, n < N, 0), tl.load(b + G * N, n < N, 0)


@triton.jit(do_not_specialize=["rows", "first"])
def chunk_scan_kernel(
    y: Ptr, convolved: Ptr, steps: Ptr, rows: Int, states: Ptr,
    offsets: Ptr, slots: Ptr, starts: Ptr, first: Int, scalars: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = H * P + 2 * G * N
    # Operands that dt scales take y's dtype. In float32 they run as TF32, as precise as float16.
    wide: tl.constexpr = y.dtype.element_ty
    head, sequence = tl.program_id(1), first + tl.program_id(2)
    begin, count = _rows(offsets, sequence)
    if count == 0:
        return
    n, p = tl.arange(0, BLOCK_N), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    cells, exist, state = _load_state(  # S', as [n, p]
        states, slots, starts, sequence, head, n[:, None], p, H, N, P
    )
    skip = load_skip(scalars, head, H)
    g_last = tl.load(steps + 2 * (head * rows + begin + tl.minimum(count, CHUNK)) - 1)

    i = tl.arange(0, CHUNK)
    for done in range(0, count, CHUNK):
        # A short chunk is filled up with its last token, at dt = 0, so that no load needs a mask.
        row, last = begin + done, tl.minimum(count - done, CHUNK) - 1
        t, live = tl.minimum(i, last)[:, None], i <= last
        tokens, pairs = convolved + row * CHANNELS, steps + 2 * (head * rows + row)
        x, b, c = _load_xbc(tokens, t * CHANNELS, head, n[None, :], p, G, H, N, P)
        dt, g = tl.split(tl.load(pairs + (2 * t + tl.arange(0, 2)[None, :])))
        dt = tl.where(live, dt, 0)
        # This is fetched a chunk ahead by hand. Triton would stage it in shared memory, and those
        # few bytes more would leave a Hopper multiprocessor room for one program instead of two.
        g_next = tl.load(pairs + 2 * tl.minimum(count - done, 2 * CHUNK) - 1)

        decays = tl.exp2(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        scores = tl.dot(c, b.T) * decays * dt[None, :]
        carried = tl.dot(c.to(wide), state.to(wide)) * tl.exp2(g)[:, None]
        result = tl.dot(scores.to(wide), x.to(wide), carried + skip * x.to(tl.float32))
        out = y + (row * H + head) * P
        tl.store(out + (i[:, None] * H * P + p), result, live[:, None] & (p < P))
        gained = x * (tl.exp2(g_last - g) * dt)[:, None]
        state = tl.dot(b.T.to(wide), gained.to(wide), state * tl.exp2(g_last))
        g_last = g_next
    tl.store(cells, state, exist)


@triton.jit(do_not_specialize=["rows", "first"])
def token_scan_kernel(
    y: Ptr, convolved: Ptr, steps: Ptr, rows: Int, states: Ptr,
    offsets: Ptr, slots: Ptr, starts: Ptr, first: Int, scalars: Ptr,
    G: tl.constexpr, H: tl.constexpr, N: tl.constexpr, P: tl.constexpr,
    BLOCK_N: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence = tl.program_id(1), first + tl.program_id(2)
    begin, count = _rows(offsets, sequence)
    if count == 0:
        return
    n, p = tl.arange(0, BLOCK_N)[None, :], tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cells, exist, state = _load_state(states, slots, starts, sequence, head, n, p, H, N, P)
    skip = load_skip(scalars, head, H)
    for row in range(begin, begin + count):
        x, b, c = _load_xbc(convolved, row * (H * P + 2 * G * N), head, n, p, G, H, N, P)
        dt = tl.load(steps + 2 * (head * rows + row))
        state = state * tl.exp2(log2_decay(dt, scalars, head, H)) + dt * x * b
        result = tl.sum(state * c, 1, keep_dims=True) + skip * x
        tl.store(y + (row * H + head) * P + p, result, p < P)
    tl.store(cells, state, exist)
