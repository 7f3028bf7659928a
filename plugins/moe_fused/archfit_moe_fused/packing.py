"""From weight records to the banks that kernels/bank.cuh describes."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from archfit_moe_fused import layout
from archfit_moe_fused.layout import PANEL_TILES, TILE_ROWS, Matrix
from archfit_moe_fused.sources import kernel_for
from core import Device
from core.cuda.sizes import WARP
from core.cuda.weight_only import pack_arguments
from core.ops import DenseWeight, Fp8Weight, Int4Weight, MoeRequest, MoeWeights, Nvfp4Weight


def pack(request: MoeRequest, weights: MoeWeights[Any], device: Device) -> tuple[Tensor, ...]:
    """Return the banks, in the order of `layout.bank_specs`."""
    gate_up, down = layout.matrices(request)
    packers = [
        _Packer(request, device, gate_up, weights.gate_up, is_gated=True),
        _Packer(request, device, down, weights.down, is_gated=False),
    ]
    scales = [packer.row_scales() for packer in packers if layout.has_row_scales(request)]
    return (*(packer.bank() for packer in packers), *scales)


@attrs.frozen
class _Packer:
    request: MoeRequest
    device: Device
    matrix: Matrix
    weight: Any
    is_gated: bool

    def row_scales(self) -> Tensor:
        return self._in_quads(self.weight.scales).contiguous()

    def bank(self) -> Tensor:
        matrix, experts = self.matrix, self.request.experts
        names = [f.name for f in attrs.fields(type(self.weight)) if f.name != "input_scale"]
        tensors = {n: t for n in names if (t := getattr(self.weight, n)) is not None}
        bank: Tensor = tensors[names[0]].new_empty((experts, *matrix.shape), dtype=torch.uint8)
        step = max(1, layout.PACKED_AT_ONCE // matrix.nbytes)
        for some in (slice(first, first + step) for first in range(0, experts, step)):
            record = type(self.weight)(**{n: self._in_tiles(t[some]) for n, t in tensors.items()})
            slabs = self._slabs(record).view(
                -1, matrix.panels, PANEL_TILES, matrix.slabs, matrix.slab.nbytes
            )
            bank[some] = slabs.transpose(2, 3)
        return bank

    def _in_quads(self, tensor: Tensor) -> Tensor:
        """Interleave the gate and up rows of [experts, rows, ...], and pad them to whole panels."""
        if self.is_gated:
            tensor = torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + [0, self.matrix.rows - tensor.shape[1]])

    def _in_tiles(self, tensor: Tensor) -> Tensor:
        """Stack the experts' rows into one matrix, in the order of their tiles."""
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        strips = self._in_quads(tensor).reshape(-1, 8, 4, *tensor.shape[2:])
        return strips.transpose(1, 2).flatten(0, 2).contiguous()

    def _slabs(self, record: DenseWeight | Fp8Weight | Int4Weight | Nvfp4Weight) -> Tensor:
        """Return the record's bytes as [tiles][slabs]."""
        if isinstance(record, DenseWeight | Fp8Weight):
            values = F.pad(record.values, (0, self.matrix.inputs - record.values.shape[1]))
            # A row is g + 8 * h, and an input 32 * half + 16 * step + 8 * c + 2 * t + e.
            axes = ["tile", "h", "g", "slab", "half", "step", "c", "t", "e"]
            stored = "half step g t c h e" if values.itemsize == 2 else "half g t step c e h"
            values = values.view(-1, 2, 8, self.matrix.slabs, 2, 2, 2, 4, 2)
            order = [axes.index(axis) for axis in ("tile", "slab", *stored.split())]
            return values.permute(order).contiguous().view(torch.uint8)
        rows, inputs = len(record.codes), 2 * record.codes.shape[1]
        grid = (rows // TILE_ROWS, self.matrix.slabs)
        slabs = record.codes.new_empty((*grid, self.matrix.slab.nbytes))
        header = f"<weight_only/{self.request.format}/pack.cuh>"
        kernel = kernel_for(self.request, self.device, "pack", PACK_HEADER=header)
        kernel.launch(grid, WARP, slabs, rows, inputs, False, *pack_arguments(record))
        return slabs
