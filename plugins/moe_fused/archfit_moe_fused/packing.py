"""From weight records to the banks that kernels/bank.cuh describes."""

import math
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from archfit_moe_fused import layout
from archfit_moe_fused.layout import PANEL_TILES, TILE_ROWS, Matrix
from archfit_moe_fused.sources import header_for, kernel_for
from core import Device
from core.cuda.sizes import WARP
from core.cuda.weight_only import Packable, pack_arguments, row_scales, slab_for
from core.formats import tensors_of
from core.ops import DenseWeight, MoeRequest, MoeWeights, Mxfp4Weight


def pack(request: MoeRequest, weights: MoeWeights[Any], device: Device) -> tuple[Tensor, ...]:
    """Return the banks, in the order of `layout.bank_specs`."""
    gate_up, down = layout.matrices(request)
    packed = [
        _Packer(request, device, gate_up, is_down=False).pack(
            weights.gate_up, weights.gate_up_bias
        ),
        _Packer(request, device, down, is_down=True).pack(weights.down, weights.down_bias),
    ]
    return tuple(bank for pair in zip(*packed, strict=True) for bank in pair if bank is not None)


@attrs.frozen
class _Packer:
    request: MoeRequest
    device: Device
    matrix: Matrix
    is_down: bool

    def pack(self, weight: Any, bias: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the bank of slabs, and those of the rows' scales and biases if there are any."""
        matrix, experts, tensors = self.matrix, self.request.experts, _by_row(weight)
        like = next(iter(tensors.values()))
        bank, scales = like.new_empty((experts, *matrix.shape), dtype=torch.uint8), None
        if layout.has_row_scales(self.request):
            scales = like.new_empty((experts, matrix.rows), dtype=torch.float32)
        step = max(1, layout.PACKED_AT_ONCE // matrix.nbytes)
        for some in (slice(first, first + step) for first in range(0, experts, step)):
            record = type(weight)(**{name: tensor[some] for name, tensor in tensors.items()})
            record = record.as_nvfp4() if isinstance(record, Mxfp4Weight) else record
            if scales is not None:
                scales[some] = self._in_quads(row_scales(record))
            record = type(record)(**{n: self._in_tiles(t) for n, t in _by_row(record).items()})
            shape = (-1, matrix.panels, PANEL_TILES, matrix.slabs, matrix.slab.nbytes)
            bank[some] = self._slabs(record).view(shape).transpose(2, 3)
        return bank, scales, None if bias is None else self._in_quads(bias.float()).contiguous()

    def _in_quads(self, tensor: Tensor) -> Tensor:
        """Interleave the gate and up rows of [experts, rows, ...], and pad them to whole panels."""
        if self.request.is_gated and not self.is_down:
            tensor = torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + [0, self.matrix.rows - tensor.shape[1]])

    def _in_tiles(self, tensor: Tensor) -> Tensor:
        """Stack the experts' rows into one matrix, in the order of their tiles."""
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        strips = self._in_quads(tensor).reshape(-1, 8, 4, *tensor.shape[2:])
        return strips.transpose(1, 2).flatten(0, 2).contiguous()

    def _slabs(self, record: DenseWeight | Packable) -> Tensor:
        """Return the record's bytes as [tiles][slabs]."""
        if isinstance(record, DenseWeight):
            values = F.pad(record.values, (0, self.matrix.inputs - record.values.shape[1]))
            # A row is g + 8 * h, and an input 16 * step + 8 * c + 2 * t + e.
            axes = ["tile", "h", "g", "slab", "step", "c", "t", "e"]
            order = [axes.index(axis) for axis in ("tile", "slab", "step", "g", "t", "c", "h", "e")]
            values = values.view(-1, 2, 8, self.matrix.slabs, 4, 2, 4, 2)
            return values.permute(order).contiguous().view(torch.uint8)
        request, rows = self.request, len(record.scales)
        inputs = request.intermediate if self.is_down else request.hidden
        grid = (rows // TILE_ROWS, self.matrix.slabs)
        slabs = record.scales.new_empty((*grid, slab_for(request).nbytes), dtype=torch.uint8)
        kernel = kernel_for(request, self.device, "pack", PACK_HEADER=header_for(request, "pack"))
        kernel.launch(grid, WARP, slabs, rows, inputs, False, *pack_arguments(record))
        if request.format != "mxfp4":
            return slabs
        narrow = slabs.new_empty((*grid, self.matrix.slab.nbytes))
        kernel_for(request, self.device, "narrow").launch(math.prod(grid), WARP, narrow, slabs)
        return narrow


def _by_row(weight: Any) -> dict[str, Tensor]:
    """Return the record's tensors but for its input scale, which the kernels do not use."""
    return {name: tensor for name, tensor in tensors_of(weight).items() if name != "input_scale"}
