"""The product of many rows in Triton, which has each architecture's fastest FP8 instruction.

It reads the operands as layout.cuh lays them out.
"""

import triton
import triton.language as tl

from archfit_dense.gemm_kernels import proxy_fence, tile_epilogue
from archfit_dense.layer_kernels import Float, Int, Ptr, Tile


@triton.jit
def _in_lines(lines: Tile) -> Tile:
    """Return where the 128 values of each of a step's lines are."""
    k = tl.arange(0, 128)[None, :]
    return tl.max_contiguous(tl.multiple_of(lines * 128 + (k ^ lines % 8 * 16), (1, 16)), (1, 16))


@triton.jit(do_not_specialize=["rows"])
def tiled_kernel(
    out: Ptr, x: Ptr, x_scales: Ptr, rows: Int, weights: Ptr, row_scales: Ptr, block_scales: Ptr,
    bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, STEPS: tl.constexpr, SWIGLU: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (blocks of tokens, panels), so programs that run together share their weights."""
    first, panel = tl.program_id(0).to(tl.int64) * TOKENS, tl.program_id(1).to(tl.int64)
    m, n = tl.arange(0, TOKENS), tl.arange(0, 128)[:, None]
    x += first * STEPS * 128 + _in_lines(m[:, None])
    x_scales += first * STEPS + m[None, :]
    weights += panel * STEPS * 128 * 128 + _in_lines(n // 32 * 32 + n % 4 * 8 + n // 4 % 8)

    sums = tl.zeros((128, TOKENS), tl.float32)
    for step in range(STEPS):
        operands = tl.load(weights + step * 128 * 128), tl.load(x + step * TOKENS * 128)
        proxy_fence()
        part = tl.dot(operands[0], operands[1].T)  # A new sum, as consumer.cuh explains.
        if block_scales is not None:
            part *= tl.load(block_scales + (panel * STEPS + step) * 128 + n).to(tl.float32)
        sums += part * tl.load(x_scales + step * TOKENS)
    sums *= tl.load(row_scales + panel * 128 + n)

    out += first * (N // 2 if SWIGLU else N)
    if residual is not None:
        residual += first * residual_stride
    tile_epilogue(
        out, sums.T, rows - first, panel, bias, alpha, residual, residual_stride, N, 128, SWIGLU
    )
