"""FP8 weights: the fused GEMM's kernels for a decode step, and a tiled one in place of cuBLAS.

All of them scale their float32 sums before they round, so a float16 result cannot overflow early.
"""

import torch
from torch import Tensor

from archfit_dense.fp8_kernels import encode_kernel, tiled_kernel
from archfit_dense.gemm import FusedGemm
from archfit_dense.layer_ops import row_warps
from archfit_dense.tiles import ENCODED_IN_PRODUCT_ROWS, prefill_tile
from core import Device
from core.cuda.arguments import row_stride
from core.cuda.sizes import divide_up, power_of_two_up
from core.ops import Fp8Weight, GemmRequest, GemmWeights


class WeightOnlyGemm(FusedGemm):
    def __init__(
        self, request: GemmRequest, weights: GemmWeights[Fp8Weight], device: Device
    ) -> None:
        super().__init__(request, weights, device)
        if (device.capability or ()) < (8, 9):
            self._weight = self._weight.view(torch.int8)
        self._scales = weights.weight.scales
        self._tile = prefill_tile(device, k=64)

    def _prefill(self, x: Tensor, residual: Tensor | None) -> Tensor:
        tile, rows, (outputs, inputs) = self._tile, len(x), self._weight.shape
        out = x.new_empty((rows, self._width), dtype=self._dtype)
        tiled_kernel[divide_up(rows, tile.m), divide_up(outputs, tile.n)](
            out, x, x.stride(0), rows, self._weight, self._scales, self._input_scale,
            self._bias, self._alpha, residual, row_stride(residual),
            outputs, inputs, self._swiglu, tile.m, tile.n, tile.k,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out


class W8A8Gemm(WeightOnlyGemm):
    def __init__(
        self, request: GemmRequest, weights: GemmWeights[Fp8Weight], device: Device
    ) -> None:
        super().__init__(request, weights, device)
        self._input_scale = weights.weight.input_scale
        self._tile = prefill_tile(device, k=128)

    def _prepare(self, x: Tensor) -> Tensor:
        if self._gain is None and 0 < len(x) <= ENCODED_IN_PRODUCT_ROWS:
            return x
        out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        block = power_of_two_up(x.shape[1])
        encode_kernel[(len(x),)](
            out, x, x.stride(0), self._gain, float(self._norm.eps), float(self._norm.offset),
            self._input_scale, x.shape[1], block, self._pdl,
            num_warps=row_warps(block), launch_pdl=self._pdl,
        )  # fmt: skip
        return out
