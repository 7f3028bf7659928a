"""Prefill of sequences of any lengths: the convolution, the delta rule, and the gated norm.

The delta rule is a solve and a scan over chunks. Where Triton uses no tensor cores, it runs
token by token.

In a chunk with the state S before it, let G be the running sum of the log decays and E[i, j] =
exp(G[i] - G[j]) for j <= i, else 0. The tokens' corrections N then solve a triangular system, and
only the last two lines depend on the previous chunk:

    A = strictly_lower(beta * K K' * E)        W = inverse(I + A) diag(beta)        P = Q K' * E
    N = W (V - exp(G) K S')                    O = exp(G) Q S' + P N
    S <- exp(G[last]) S + N' (exp(G[last] - G) K)

Every exponent is at most 0. The grid's last axis counts sequences from `first` on.
"""

import math

import triton
import triton.language as tl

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

_LOG2_E = tl.constexpr(math.log2(math.e))

_LEAST_LOG2_DECAY = tl.constexpr(-32.0)
"""A token that decays so much has erased the state. A lower value would only take digits from G."""


@triton.jit
def _dot(left: Tile, right: Tile, total: Tile | None = None) -> Tile:
    """tl.dot, with float32 operands split in three parts, since TF32 truncates them to 11 bits."""
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def _rows(offsets: Ptr, sequence: Int) -> tuple[Int, Int]:
    """Return a sequence's first row and its number of rows."""
    begin = tl.load(offsets + sequence)
    return begin.to(tl.int64), tl.load(offsets + sequence + 1) - begin


@triton.jit
def _load_qk(
    rows: Tile, live: Tile, key_head: Int,
    HK: tl.constexpr, DK: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    dk = tl.arange(0, BLOCK_K)[None, :]
    q = rows + key_head * DK + dk
    return tl.load(q, live & (dk < DK), 0), tl.load(q + HK * DK, live & (dk < DK), 0)


@triton.jit
def _load_state(
    states: Ptr, slots: Ptr, starts: Ptr, sequence: Int, head: Int, dk: Tile, dv: Tile,
    HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Return pointers into a head's state, their mask, and the values (zeros at position 0)."""
    cells = states + (tl.load(slots + sequence).to(tl.int64) * HV + head) * DV * DK + dv * DK + dk
    exist = (dk < DK) & (dv < DV)
    return cells, exist, tl.load(cells, exist & (tl.load(starts + sequence) > 0), 0)


@triton.jit(do_not_specialize=["first"])
def convolve_kernel(
    convolved: Ptr, qkv: Ptr, qkv_stride: Int, conv_states: Ptr, taps: Ptr,
    offsets: Ptr, slots: Ptr, starts: Ptr, first: Int,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Convolution, SiLU and the q/k norm. Grid: (token block, head of q, k or v, sequence)."""
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    head, sequence = tl.program_id(1), first + tl.program_id(2)
    begin, count = _rows(offsets, sequence)
    if tl.program_id(0) * TOKENS >= count:
        return
    start = tl.load(starts + sequence)
    d = tl.arange(0, BLOCK)[None, :]
    channel = tl.where(head < 2 * HK, head * DK, 2 * HK * DK + (head - 2 * HK) * DV) + d
    live = d < tl.where(head < 2 * HK, DK, DV)
    raw = qkv + begin * qkv_stride + channel
    conv_state = conv_states + tl.load(slots + sequence).to(tl.int64) * RING * CHANNELS + channel

    t = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    y = convolve(
        raw, qkv_stride, conv_state, taps, channel, live, t, count, start, CHANNELS, TAPS, RING
    )
    if head < 2 * HK:
        y = l2_norm(y) * tl.where(head < HK, DK**-0.5, 1.0)
    tl.store(convolved + (begin + t) * CHANNELS + channel, y, live & (t < count))

    if tl.program_id(0) == 0:  # Only this block reads the conv state, so it updates it.
        tl.debug_barrier()
        last = count - 1 - t
        keep = live & (t < TAPS) & (last >= 0)
        newest = tl.load(raw + last.to(tl.int64) * qkv_stride, keep)
        tl.store(conv_state + (start + last) % RING * CHANNELS, newest, keep)


@triton.jit
def _invert_unit_lower(below: Tile, CHUNK: tl.constexpr, OPERAND: tl.constexpr) -> Tile:
    """inverse(I + below), by doubling the size of the diagonal blocks that are already inverted.

    inverse([[X, 0], [C, Y]]) has -inverse(Y) C inverse(X) in its corner. That is forward
    substitution by blocks, so it is as stable, but runs on tensor cores. No entry exceeds 1, so
    float16 can stand in for bfloat16, with three more bits.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, below, 0)
    tl.static_assert(CHUNK == 1 << 6)
    for level in tl.static_range(1, 6):
        corners = tl.where((i ^ j) >> level == 1, below, 0).to(OPERAND)
        blocks = inverse.to(OPERAND)
        inverse -= _dot(_dot(blocks, corners).to(OPERAND), blocks)
    return inverse


@triton.jit(do_not_specialize=["first", *GATES])
def solve_kernel(
    matrices: Ptr, decays: Ptr, convolved: Ptr, b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    a_log: Ptr, dt_bias: Ptr, offsets: Ptr, first: Int,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Write W and P into [rows, HV, 2, CHUNK], and G. Grid: (chunk, value head, sequence)."""
    head = tl.program_id(1)
    begin, count = _rows(offsets, first + tl.program_id(2))
    if tl.program_id(0) * CHUNK >= count:
        return
    i = tl.arange(0, CHUNK)
    live = tl.program_id(0) * CHUNK + i < count
    row = begin + tl.program_id(0) * CHUNK + i
    beta = tl.sigmoid(tl.load(b + row * b_stride + head, live, 0).to(tl.float32))
    steps = log_decay(tl.load(a + row * a_stride + head, live, 0), head, a_log, dt_bias)
    g = tl.cumsum(tl.where(live, steps, 0))
    tl.store(decays + row * HV + head, g, live)

    rows = convolved + row[:, None] * (2 * HK * DK + HV * DV)
    q, k = _load_qk(rows, live[:, None], head // (HV // HK), HK, DK, BLOCK_K)
    decay = tl.exp(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
    w = matrices + (row[:, None] * HV + head) * 2 * CHUNK + i[None, :]
    tl.store(w + CHUNK, _dot(q, k.T) * decay, live[:, None])
    below = tl.where(i[:, None] > i[None, :], beta[:, None] * _dot(k, k.T) * decay, 0)
    operand: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    tl.store(w, _invert_unit_lower(below, CHUNK, operand) * beta[None, :], live[:, None])


@triton.jit(do_not_specialize=["first"])
def scan_kernel(
    out: Ptr, convolved: Ptr, matrices: Ptr, decays: Ptr, states: Ptr,
    offsets: Ptr, slots: Ptr, starts: Ptr, first: Int,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute N, O and S chunk by chunk. Grid: (rows of the state, value head, sequence)."""
    head, sequence = tl.program_id(1), first + tl.program_id(2)
    begin, count = _rows(offsets, sequence)
    if count == 0:
        return
    dtype: tl.constexpr = convolved.dtype.element_ty
    dk = tl.arange(0, BLOCK_K)[:, None]
    dv = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    cells, in_state, state = _load_state(  # S', key axis first
        states, slots, starts, sequence, head, dk, dv, HV, DK, DV
    )

    i = tl.arange(0, CHUNK)
    for done in range(0, count, CHUNK):
        live = (done + i < count)[:, None]
        row = (begin + done + i)[:, None]
        rows = convolved + row * (2 * HK * DK + HV * DV)
        q, k = _load_qk(rows, live, head // (HV // HK), HK, DK, BLOCK_K)
        v = tl.load(rows + 2 * HK * DK + head * DV + dv, live & (dv < DV), 0)
        matrix = matrices + (row * HV + head) * 2 * CHUNK + i[None, :]
        w, p = tl.load(matrix, live, 0), tl.load(matrix + CHUNK, live, 0)
        g_last = tl.load(decays + (begin + tl.minimum(done + CHUNK, count) - 1) * HV + head)
        g = tl.load(decays + row * HV + head, live, 0)

        rounded = state.to(dtype)
        n = _dot(w, (v - tl.exp(g) * _dot(k, rounded)).to(dtype))
        o = _dot(p, n.to(dtype), tl.exp(g) * _dot(q, rounded))
        tl.store(out + (row * HV + head) * DV + dv, o, live & (dv < DV))
        decayed = n * tl.exp(tl.minimum(g_last - g, 0))
        state = _dot(k.T, decayed.to(dtype), state * tl.exp(g_last))
    tl.store(cells, state, in_state)


@triton.jit(do_not_specialize=["rows", "first", *GATES])
def steps_kernel(
    steps: Ptr, rows: Int, b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    a_log: Ptr, dt_bias: Ptr, offsets: Ptr, first: Int,
    HV: tl.constexpr, CHUNK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Write beta, and G to the base 2, into [HV, rows, 2], for the solve and the scan in volta/.

    Grid: (chunk, block of heads, sequence).
    """
    begin, count = _rows(offsets, first + tl.program_id(2))
    if tl.program_id(0) * CHUNK >= count:
        return
    t = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)[:, None]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :]
    row, live = begin + t, (t < count) & (head < HV)
    beta = tl.sigmoid(tl.load(b + row * b_stride + head, live, 0).to(tl.float32))
    raw = tl.load(a + row * a_stride + head, live, 0)
    decays = _LOG2_E * log_decay(raw, tl.minimum(head, HV - 1), a_log, dt_bias)
    pairs = steps + 2 * (head * rows + row)
    tl.store(pairs, beta, live)
    tl.store(pairs + 1, tl.cumsum(tl.maximum(decays, _LEAST_LOG2_DECAY), 0), live)


@triton.jit(do_not_specialize=["first", *GATES])
def recurrent_kernel(
    out: Ptr, convolved: Ptr, b: Ptr, b_stride: Int, a: Ptr, a_stride: Int,
    a_log: Ptr, dt_bias: Ptr, states: Ptr, offsets: Ptr, slots: Ptr, starts: Ptr, first: Int,
    HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute O and S token by token. Grid: (rows of the state, value head, sequence)."""
    head, sequence = tl.program_id(1), first + tl.program_id(2)
    begin, count = _rows(offsets, sequence)
    if count == 0:
        return
    dk = tl.arange(0, BLOCK_K)[None, :]
    dv = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cells, in_state, state = _load_state(states, slots, starts, sequence, head, dk, dv, HV, DK, DV)
    for row in range(begin, begin + count):
        token = convolved + row * (2 * HK * DK + HV * DV)
        q, k = _load_qk(token, True, head // (HV // HK), HK, DK, BLOCK_K)
        v = tl.load(token + 2 * HK * DK + head * DV + dv, dv < DV, 0)
        beta = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
        state *= tl.exp(log_decay(tl.load(a + row * a_stride + head), head, a_log, dt_bias))
        state += beta * (v - tl.sum(state * k, 1, keep_dims=True)) * k
        tl.store(out + (row * HV + head) * DV + dv, tl.sum(state * q, 1, keep_dims=True), dv < DV)
    tl.store(cells, state, in_state)


@triton.jit(do_not_specialize=["first"])
def norm_kernel(
    out: Ptr, z: Ptr, z_stride: Int, gain: Ptr, eps: Float, first: Int,
    HV: tl.constexpr, DV: tl.constexpr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm, in place. Grid: (row from `first` on, block of heads)."""
    row = (first + tl.program_id(0)).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dv = tl.arange(0, BLOCK_V)[None, :]
    live = (head < HV) & (dv < DV)
    place = out + (row * HV + head) * DV + dv
    read = tl.load(place, live, 0).to(tl.float32)
    gates = tl.load(z + row * z_stride + head * DV + dv, live)
    mean_square = tl.sum(read * read, 1, keep_dims=True) / DV
    tl.store(place, gated_norm(read, mean_square, gates, tl.load(gain + dv, dv < DV), eps), live)
