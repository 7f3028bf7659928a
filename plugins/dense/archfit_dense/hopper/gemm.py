"""The fused GEMM with Hopper's own product for the rows of a decode step."""

from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from archfit_dense.gemm import FusedGemm
from archfit_dense.hopper import TOKENS, Shape, shape_for
from archfit_dense.layer_ops import row_stride
from core import Device
from core.cuda import Kernel
from core.cuda.arguments import in_whole_pieces
from core.cuda.compiler import VALUES, Defines
from core.ops import DenseWeight, Fp8Weight, GemmRequest, GemmWeights

_SOURCE, _THREADS = Path(__file__).with_suffix(".cu"), 256


class HopperGemm(FusedGemm):
    def __init__(
        self, request: GemmRequest, weights: GemmWeights[DenseWeight | Fp8Weight], device: Device
    ) -> None:
        super().__init__(request, weights, device)
        self._request, self._device = request, device
        self._weight = in_whole_pieces(self._weight)
        self._bias_quads = None
        if (bias := weights.bias) is not None:  # in the blocks' order
            bias = bias.reshape(2, -1).T.flatten() if request.swiglu else bias
            self._bias_quads = F.pad(bias.float(), (0, -len(bias) % 4))
        self._kernels: dict[int, tuple[Shape, Kernel]] = {}

    def _skinny(self, x: Tensor, residual: Tensor | None) -> Tensor:
        rows, (outputs, inputs) = len(x), self._weight.shape
        tokens = next(most for most in TOKENS if rows <= most)
        if tokens not in self._kernels:
            self._kernels[tokens] = self._compile(tokens)
        shape, kernel = self._kernels[tokens]
        out, x = x.new_empty((rows, self._width)), in_whole_pieces(x)
        kernel.launch(
            -(-outputs // shape.rows) * shape.split, _THREADS,
            self._weight, outputs, inputs, x, x.stride(0), rows,
            out, self._bias_quads, self._alpha, residual, row_stride(residual),
            cluster=shape.split, dependent=True,
        )  # fmt: skip
        return out

    def _compile(self, tokens: int) -> tuple[Shape, Kernel]:
        shape = shape_for(self._request, self._device, tokens)
        sizes = {name.upper(): value for name, value in shape._asdict().items()}
        defines: Defines = {"VALUE": VALUES[self._dtype], "SWIGLU": self._swiglu, **sizes}
        return shape, Kernel(_SOURCE, "gemm", self._device, defines=defines, shared=shape.shared)
