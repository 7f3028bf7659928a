"""The layer ops, one launch each."""

from typing import Any

import torch
from torch import Tensor

from archfit_dense.layer_kernels import (
    activate_kernel,
    epilogue_kernel,
    gate_kernel,
    norm_kernel,
    rotary_kernel,
    softcap_kernel,
)
from core import Device
from core.cuda.arguments import row_stride
from core.cuda.sizes import divide_up, power_of_two_up
from core.ops import Activation, LayerOps, LayerOpsRequest, Norm

_EPILOGUE_BLOCK = 1024


def build(request: LayerOpsRequest, weights: None, device: Device) -> LayerOps:
    return TritonLayerOps(device)


class TritonLayerOps:
    def __init__(self, device: Device) -> None:
        pdl = device.has_dependent_launch
        self._launch = {"PDL": pdl, "launch_pdl": pdl}

    def norm(self, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        return self.norm_add(x, weight, norm, None, 1.0)

    def norm_add(
        self, y: Tensor, weight: Tensor, norm: Norm, residual: Tensor | None, alpha: float
    ) -> Tensor:
        return self._per_head(
            norm_kernel, y, weight, float(norm.eps), float(norm.offset),
            residual, row_stride(residual), None if alpha == 1 else float(alpha),
        )  # fmt: skip

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        width = x.shape[1] if activation == "relu2" else x.shape[1] // 2
        return self._per_value(activate_kernel, x, activation, width)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return self._per_value(softcap_kernel, x, float(cap), x.shape[1])

    def rotary(self, x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
        return self._per_head(rotary_kernel, x, positions, frequencies, len(frequencies))

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._per_head(gate_kernel, x, gate, *_strides(gate), int(gate.shape[-1] > 1))

    def swiglu(self, x: Tensor) -> Tensor:
        return self.epilogue(x[:, None], x.dtype, None, 1.0, None, swiglu=True)

    def add(self, y: Tensor, bias: Tensor | None, alpha: float, residual: Tensor | None) -> Tensor:
        return self.epilogue(y[:, None], y.dtype, bias, alpha, residual, swiglu=False)

    def epilogue(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        bias: Tensor | None,
        alpha: float,
        residual: Tensor | None,
        swiglu: bool,
    ) -> Tensor:
        """Apply the epilogue to a product that is given as partial sums [rows, parts, outputs]."""
        rows, count, outputs = parts.shape
        width = outputs // 2 if swiglu else outputs
        out = parts.new_empty((rows, width), dtype=dtype)
        epilogue_kernel[rows, divide_up(width, _EPILOGUE_BLOCK)](
            out, parts, parts.stride(0), parts.stride(1),
            bias, float(alpha), residual, row_stride(residual),
            count, swiglu, width, _EPILOGUE_BLOCK, **self._launch,
        )  # fmt: skip
        return out

    def _per_value(self, kernel: Any, x: Tensor, setting: object, width: int) -> Tensor:
        out = x.new_empty((len(x), width))
        kernel[len(x), divide_up(width, _EPILOGUE_BLOCK)](
            out, x, x.stride(0), setting, width, _EPILOGUE_BLOCK, **self._launch
        )
        return out

    def _per_head(self, kernel: Any, x: Tensor, *arguments: object) -> Tensor:
        out = x.new_empty(x.shape)
        width = x.shape[-1]
        block = power_of_two_up(width)
        kernel[x.shape[0], x.shape[1] if x.dim() == 3 else 1](
            out, x, *_strides(x), *arguments, width, block,
            num_warps=row_warps(block), **self._launch,
        )  # fmt: skip
        return out


def row_warps(block: int) -> int:
    """Return the number of warps for a program that holds a whole row."""
    return min(max(block // 256, 1), 16)


def _strides(x: Tensor) -> tuple[int, int]:
    """Return the strides from row to row, and from head to head."""
    return x.stride(0), x.stride(1) if x.dim() == 3 else 0
