"""The FP8 kernels beyond those of decode: input quantization, and a GEMM for many rows."""

import triton
import triton.language as tl

from archfit_dense.e4m3 import encode
from archfit_dense.gemm_kernels import accumulate, tile_epilogue, weight_rows
from archfit_dense.layer_kernels import Float, Int, Ptr, pdl_launch_and_wait


@triton.jit
def encode_kernel(
    out: Ptr, x: Ptr, x_stride: Int, gain: Ptr, eps: Float, offset: Float, input_scale: Ptr,
    K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Norm a row if there is a gain, and quantize it to e4m3 with no rounding in between."""
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x_scale = tl.load(input_scale)
    gains = None if gain is None else tl.load(gain + k, k < K, 0)
    pdl_launch_and_wait(PDL)
    values = tl.load(x + row * x_stride + k, k < K, 0).to(tl.float32)
    if gains is not None:
        values *= tl.rsqrt(tl.sum(values * values) / K + eps) * (gains.to(tl.float32) + offset)
    tl.store(out + row * K + k, encode(values, x_scale), k < K)


@triton.jit(do_not_specialize=["rows"])
def tiled_kernel(
    out: Ptr, x: Ptr, x_stride: Int, rows: Int, weight: Ptr, scales: Ptr, input_scale: Ptr,
    bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (rows of x, rows of the weight), so programs that run together share their weights."""
    first, block = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.program_id(1)
    m = tl.minimum(first + tl.arange(0, BLOCK_M), rows - 1)[:, None]
    n = weight_rows(block, N, BLOCK_N, BLOCK_N, SWIGLU)[:, None]
    x_scale = None if input_scale is None else tl.load(input_scale)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inside = (K % BLOCK_K == 0) | (k < K)
        values = tl.load(x + m * x_stride + k, inside, 0.0)
        sums = accumulate(sums, tl.load(weight + n * K + k, inside, 0.0), values, x_scale)
    sums *= tl.load(scales + n)

    out += first * (N // 2 if SWIGLU else N)
    if residual is not None:
        residual += first * residual_stride
    tile_epilogue(
        out, sums.T, rows - first, block, bias, alpha, residual, residual_stride, N, BLOCK_N, SWIGLU
    )
