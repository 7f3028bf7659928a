"""Products of a few rows with a large weight, whose time is that of reading the weight once.

With dependent launch (PDL) a kernel's programs start while the kernel before it drains, and wait
only when they need its result. They let the next kernel in after that wait and not before, so at
most one product's programs ever stand idle on the multiprocessors.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_dense.layer_kernels import Float, Int, Ptr, Tile, finish


@triton.jit
def _weight_rows(
    N: tl.constexpr, SHARE: tl.constexpr, BLOCK_N: tl.constexpr, SWIGLU: tl.constexpr
) -> Tile:
    """The rows from this program's first on. Gate and up alternate; none is past the last."""
    n = tl.program_id(0) * SHARE + tl.arange(0, BLOCK_N)
    if SWIGLU:
        n = tl.minimum(n // 2, N // 2 - 1) + n % 2 * (N // 2)
    return tl.minimum(n, N - 1).to(tl.int64)


@triton.jit
def _load(rows: Tile, step: Int, K: tl.constexpr, BLOCK_K: tl.constexpr) -> Tile:
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(rows + k, k < K, 0)


@triton.jit
def _finish_tile(
    out: Ptr, sums: Tile, rows: Int, bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, SHARE: tl.constexpr, SWIGLU: tl.constexpr,
) -> None:  # fmt: skip
    """Finish float32 sums [rows, weight rows], ordered as `_weight_rows` has them."""
    WIDTH: tl.constexpr = N // 2 if SWIGLU else N
    COLUMNS: tl.constexpr = SHARE // 2 if SWIGLU else SHARE
    if SWIGLU:
        y, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
    else:
        y, up = sums, None
    row, i = tl.arange(0, y.shape[0])[:, None], tl.arange(0, y.shape[1])[None, :]
    column = tl.program_id(0) * COLUMNS + i
    live = (row < rows) & (i < COLUMNS) & (column < WIDTH)
    finish(out, y, up, row, column, live, bias, alpha, residual, residual_stride, WIDTH)


@triton.jit
def gemv_kernel(
    out: Ptr, x: Ptr, weight: Ptr, gain: Ptr, eps: Float, offset: Float,
    bias: Ptr, alpha: Float, residual: Ptr,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One row, in float32 throughout. The norm's scale is a scalar, so it is applied last.

    The first AHEAD weight tiles go into registers before the wait, which keeps the memory bus
    busy through the tail of the kernel before.
    """
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    rows = weight + _weight_rows(N, BLOCK_N, BLOCK_N, SWIGLU)[:, None] * K
    tiles = ()
    for step in tl.static_range(min(STEPS, AHEAD)):
        tiles += (_load(rows, step, K, BLOCK_K),)  # type: ignore[assignment]
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

    sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for step in tl.static_range(STEPS):
        values = _load(x, step, K, BLOCK_K).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= _load(gain, step, K, BLOCK_K).to(tl.float32) + offset
        tile = tiles[step] if step < AHEAD else _load(rows, step, K, BLOCK_K)
        sums += tile.to(tl.float32) * values
    y = tl.sum(sums, 1)[None, :]
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    _finish_tile(out, y, 1, bias, alpha, residual, 0, N, BLOCK_N, SWIGLU)


@triton.jit(do_not_specialize=["rows"])
def skinny_kernel(
    out: Ptr, x: Ptr, x_stride: Int, rows: Int, weight: Ptr,
    bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr, PARTS: tl.constexpr,
    SHARE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Up to BLOCK_M rows on tensor cores, against SHARE rows of the weight as the left operand.

    With several PARTS of K, `out` takes their float32 sums as [rows, PARTS, N] instead.
    """
    STEPS: tl.constexpr = (K + PARTS * BLOCK_K - 1) // (PARTS * BLOCK_K)
    EVEN: tl.constexpr = STEPS * PARTS * BLOCK_K == K
    m, n = tl.arange(0, BLOCK_M), _weight_rows(N, SHARE, BLOCK_N, SWIGLU)[:, None]
    mine = tl.arange(0, BLOCK_N)[:, None] < SHARE
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        k = (tl.program_id(1) * STEPS + step) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = EVEN | (k < K)
        values = tl.load(x + m[:, None] * x_stride + k, (m[:, None] < rows) & inside, 0)
        sums = tl.dot(tl.load(weight + n * K + k, mine & inside, 0), values.T, sums)

    if PARTS == 1:
        _finish_tile(out, sums.T, rows, bias, alpha, residual, residual_stride, N, SHARE, SWIGLU)
    else:
        part = m[None, :] * PARTS + tl.program_id(1)
        tl.store(out + part * N + n, sums, mine & (m[None, :] < rows))
