"""The dense GEMM: passes of 8 rows, or for a large batch, dequantized slices through cuBLAS."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from archfit_awq_qpn.qpn import sizes
from archfit_awq_qpn.qpn.checks import leading, require_request
from archfit_awq_qpn.qpn.packing import pack, pad_to_steps
from archfit_awq_qpn.qpn.sizes import PASS_ROWS, STEP, TILE
from core import ArchfitError, Device
from core.cuda import Kernel
from core.cuda.arguments import require_form
from core.cuda.sizes import WARP, divide_up
from core.ops import GemmRequest, GemmWeights, Int4Weight

_SOURCE = Path(__file__).with_name("gemm.cu")
_EXPAND_THREADS = 512


class QpnGemm:
    def __init__(
        self,
        request: GemmRequest,
        weights: GemmWeights[Int4Weight],
        device: Device,
        metadata_bytes: int,
    ) -> None:
        require_request(request)
        self._device = device
        self._inputs, self._outputs = request.in_features, request.out_features
        self._tiling = tiling = sizes.gemm_tiling(request)
        self._codes, self._metadata = pack(weights.weight, tiling, device, metadata_bytes)
        defines, shared = {"RECORD_BYTES": metadata_bytes}, tiling.parts() * sizes.PARTIAL_BYTES
        self._gemm = Kernel(_SOURCE, "gemm", device, defines=defines, shared=shared)
        self._expand = Kernel(_SOURCE, "expand", device, defines=defines)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            raise ArchfitError("the request calls for no residual")
        require_form("x", x, self._device, torch.float16, leading(x), self._inputs)
        out = x.new_empty((len(x), self._outputs))
        multiply = self._in_passes if len(x) <= sizes.MAX_DIRECT_ROWS else self._through_cublas
        multiply(out, pad_to_steps(x))
        return out

    def _in_passes(self, out: Tensor, x: Tensor) -> None:
        tiles, steps, groups = self._tiling
        self._gemm.launch(
            tiles * divide_up(len(x), PASS_ROWS), self._tiling.parts() * WARP,
            out, x, *out.shape, self._codes, self._metadata, steps, groups,
        )  # fmt: skip

    def _through_cublas(self, out: Tensor, x: Tensor) -> None:
        (tiles, steps, groups), most = self._tiling, self._tiling.dequantized_tiles
        dequantized = x.new_empty((most * TILE, steps * STEP))
        blocks = divide_up(self._codes[0].numel(), _EXPAND_THREADS)
        for first in range(0, tiles, most):
            self._expand.launch(
                (blocks, min(most, tiles - first)), _EXPAND_THREADS,
                dequantized, self._codes[first:], self._metadata[first:], steps, groups,
            )  # fmt: skip
            columns = out[:, first * TILE : (first + most) * TILE]
            with _sums_in_float32():  # With `out=`, autocast leaves the product alone.
                torch.mm(x.detach(), dequantized[: columns.shape[1]].T, out=columns)


@contextlib.contextmanager
def _sums_in_float32() -> Iterator[None]:
    """Stop cuBLAS from rounding split-K partial sums to float16, which torch allows by default."""
    settings = torch.backends.cuda.matmul
    if not settings.allow_fp16_reduced_precision_reduction:
        yield
        return
    settings.allow_fp16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_fp16_reduced_precision_reduction = True
