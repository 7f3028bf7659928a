"""Products of a few rows with a large weight, whose time is that of reading the weight once.

With dependent launch (PDL), a program asks L2 for its weights and only then waits for the kernel
before it. The memory bus so stays busy through that kernel's tail, and through any short kernels
in between.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_dense.layer_kernels import Float, Int, Ptr, Tile, finish


@triton.jit
def _weight_rows(N: tl.constexpr, BLOCK_N: tl.constexpr, SWIGLU: tl.constexpr) -> Tile:
    """This program's rows. Gate and up rows alternate; a row past the end repeats the last."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if SWIGLU:
        n = tl.minimum(n // 2, N // 2 - 1) + n % 2 * (N // 2)
    return tl.minimum(n, N - 1).to(tl.int64)


@triton.jit
def _prefetch(rows: Tile, size: Int) -> None:
    """Ask L2 for `size` bytes from each pointer on, both being multiples of 16."""
    # Triton repeats a short vector across the block's threads; only its first copy may ask.
    tl.inline_asm_elementwise(
        """{
        .reg .pred first;
        mov.u32 $0, %tid.x;
        setp.lt.u32 first, $0, $3;
        @first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r,r",
        [rows, tl.cast(size, tl.int32), tl.full((), rows.shape[0], tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _load(pointers: Tile, k: Tile, K: tl.constexpr, EVEN: tl.constexpr) -> Tile:
    return tl.load(pointers + k) if EVEN else tl.load(pointers + k, k < K, 0)


@triton.jit
def _finish_tile(
    out: Ptr, sums: Tile, rows: Int, bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, SWIGLU: tl.constexpr,
) -> None:  # fmt: skip
    """Finish float32 sums [rows, weight rows], ordered as `_weight_rows` has them."""
    WIDTH: tl.constexpr = N // 2 if SWIGLU else N
    if SWIGLU:
        y, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
    else:
        y, up = sums, None
    row = tl.arange(0, y.shape[0])[:, None]
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    live = (row < rows) & (column < WIDTH)
    finish(out, y, up, row, column, live, bias, alpha, residual, residual_stride, WIDTH)


@triton.jit
def gemv_kernel(
    out: Ptr, x: Ptr, weight: Ptr, gain: Ptr, eps: Float, offset: Float,
    bias: Ptr, alpha: Float, residual: Ptr,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
    EARLY: tl.constexpr, PRE: tl.constexpr, LIMIT: tl.constexpr, EVICT: tl.constexpr,
) -> None:  # fmt: skip
    """One row, in float32 throughout. The norm's scale is a scalar, so it is applied last."""
    rows = weight + _weight_rows(N, BLOCK_N, SWIGLU) * K
    EVEN: tl.constexpr = K % BLOCK_K == 0
    if PDL and EARLY:
        gdc_launch_dependents()
    if AHEAD:
        if tl.program_id(0) < LIMIT:
            _prefetch(rows, AHEAD)
    k0 = tl.arange(0, BLOCK_K)[None, :]
    if PRE:
        w0 = tl.load(rows[:, None] + k0, k0 < K, 0, eviction_policy=EVICT)
    if PDL:
        gdc_wait()
        if not EARLY:
            gdc_launch_dependents()

    sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = _load(x, k, K, EVEN).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= _load(gain, k, K, EVEN).to(tl.float32) + offset
        if PRE and start == 0:
            w = w0
        else:
            w = tl.load(rows[:, None] + k, k < K, 0, eviction_policy=EVICT)
        sums += w.to(tl.float32) * values
    y = tl.sum(sums, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    _finish_tile(out, y, 1, bias, alpha, residual, 0, N, SWIGLU)


@triton.jit(do_not_specialize=["rows"])
def skinny_kernel(
    out: Ptr, x: Ptr, x_stride: Int, rows: Int, weight: Ptr,
    bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    AHEAD: tl.constexpr, PDL: tl.constexpr, EARLY: tl.constexpr, EVICT: tl.constexpr,
) -> None:  # fmt: skip
    """Up to BLOCK_M rows on tensor cores. The weight is the left operand, whose tiles are tall.

    With several PARTS of K, `out` takes their float32 sums as [rows, PARTS, N] instead.
    """
    STEPS: tl.constexpr = (K + PARTS * BLOCK_K - 1) // (PARTS * BLOCK_K)
    EVEN: tl.constexpr = STEPS * PARTS * BLOCK_K == K
    first = tl.program_id(1) * STEPS * BLOCK_K
    n = _weight_rows(N, BLOCK_N, SWIGLU)
    if PDL and EARLY:
        gdc_launch_dependents()
    if AHEAD:
        _prefetch(weight + n * K + tl.minimum(first, K - AHEAD // 2), AHEAD)
    if PDL:
        gdc_wait()
        if not EARLY:
            gdc_launch_dependents()

    m = tl.arange(0, BLOCK_M)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        k = first + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + m[:, None] * x_stride + k, (m[:, None] < rows) & (EVEN | (k < K)), 0)
        w = tl.load(weight + n[:, None] * K + k, EVEN | (k < K), 0, eviction_policy=EVICT)
        sums = tl.dot(w, values.T, sums)

    if PARTS == 1:
        _finish_tile(out, sums.T, rows, bias, alpha, residual, residual_stride, N, SWIGLU)
    else:
        part = (m[None, :] * PARTS + tl.program_id(1)) * N
        tl.store(out + part + n[:, None], sums, m[None, :] < rows)
