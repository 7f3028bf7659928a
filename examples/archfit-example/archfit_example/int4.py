"""x @ weight.T for int4 weights, which are decoded tile by tile and never stored wide."""

import triton
import triton.language as tl
from torch import Tensor

import core
from archfit_example import BLOCK_K
from core import ops

BLOCK_M, BLOCK_N = 16, 64


class Int4Gemm:
    def __init__(
        self, request: ops.GemmRequest, weights: ops.GemmWeights[ops.Int4Weight], _: core.Device
    ) -> None:
        self._weight = weights.weight
        self._outputs, self._inputs = request.out_features, request.in_features
        self._group = request.group_size or request.in_features

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, out = self._weight, x.new_empty((len(x), self._outputs))
        int4_kernel[triton.cdiv(len(x), BLOCK_M), triton.cdiv(self._outputs, BLOCK_N)](
            out, x, x.stride(0), len(x), weight.codes, weight.scales, weight.zeros,
            self._outputs, self._inputs, self._group, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["rows"])
def int4_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: int, rows: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor | None,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):  # a tile never straddles two groups
        k, group = first + tl.arange(0, BLOCK_K), n * (K // GROUP) + first // GROUP
        pairs = tl.load(codes + n * (K // 2) + k[:, None] // 2, mask=n < N)
        values = ((pairs >> (k[:, None] % 2 * 4)) & 15).to(tl.float32)
        zero = 8.0 if zeros is None else tl.load(zeros + group, mask=n < N).to(tl.float32)
        weight = (values - zero) * tl.load(scales + group, mask=n < N)
        inputs = tl.load(x + m * x_stride + k[None, :], mask=m < rows)
        total = tl.dot(inputs, weight.to(inputs.dtype), total)
    tl.store(out + m * N + n, total, mask=(m < rows) & (n < N))
