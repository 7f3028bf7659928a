"""The dense GEMM: passes of up to 32 rows, or for a large batch, slabs through cuBLAS."""

from pathlib import Path

import torch
from torch import Tensor

from core.cuda.arguments import require_form
from core.cuda.kernel import Kernel
from core.cuda.qpn.checks import leading, require_request
from core.cuda.qpn.layout import gemm_layout
from core.cuda.qpn.packing import pack, pad_to_steps
from core.cuda.qpn.sizes import MAX_DIRECT_ROWS, ROW_BYTES
from core.cuda.qpn.slabs import Slabs
from core.cuda.sizes import WARP, divide_up
from core.device import Device
from core.errors import ArchfitError
from core.formats import Weight
from core.ops import GemmRequest, GemmWeights

_SOURCE = Path(__file__).with_name("gemm.cu")
_PASS_ROWS = (8, 16, 32)


class QpnGemm:
    def __init__(
        self,
        request: GemmRequest,
        weights: GemmWeights[Weight],
        device: Device,
        metadata_bytes: int = 4,
    ) -> None:
        require_request(request, device)
        self._device = device
        self._inputs, self._outputs = request.in_features, request.out_features
        layout = gemm_layout(request, metadata_bytes)
        tensors = pack(weights.weight, layout, device)
        self._tiles, self._parts = layout.tiles, layout.parts()
        self._matrix = layout.arguments(tensors)
        self._through_cublas = Slabs(layout, tensors, device)
        self._kernels = {
            rows: Kernel(
                _SOURCE,
                "gemm",
                device,
                defines={**layout.decoder.defines, "PASS_ROWS": rows},
                shared=self._parts * rows * ROW_BYTES,
            )
            for rows in _PASS_ROWS
        }

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            raise ArchfitError("the request calls for no residual")
        require_form("x", x, self._device, torch.float16, leading(x), self._inputs)
        out = x.new_empty((len(x), self._outputs))
        multiply = self._in_passes if len(x) <= MAX_DIRECT_ROWS else self._through_cublas
        multiply(out, pad_to_steps(x))
        return out

    def _in_passes(self, out: Tensor, x: Tensor) -> None:
        rows = next((rows for rows in _PASS_ROWS if len(x) <= rows), _PASS_ROWS[-1])
        blocks = self._tiles * divide_up(len(x), rows)
        self._kernels[rows].launch(blocks, self._parts * WARP, out, x, *out.shape, *self._matrix)
