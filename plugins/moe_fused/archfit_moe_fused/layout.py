"""The sizes of the banks that kernels/bank.cuh describes, and of what a call holds."""

import math
from typing import NamedTuple

import torch

from core import Device
from core.cuda.sizes import divide_up
from core.cuda.weight_only import Slab, slab_for
from core.ops import MoeRequest

TILE_ROWS, PANEL_TILES = 16, 8
PANEL_ROWS = TILE_ROWS * PANEL_TILES

PACKED_AT_ONCE = 2**25
"""How many bytes of a bank are packed at a time. It is always at least one expert."""

_DENSE_SLAB = Slab(2048)
_ROUTE_BYTES = 32  # its id, its weight, its sorted index, and at worst a group of its own


class Matrix(NamedTuple):
    """The packed size of an expert's gate-and-up or down matrix."""

    slab: Slab
    panels: int
    slabs: int

    @property
    def rows(self) -> int:
        return self.panels * PANEL_ROWS

    @property
    def inputs(self) -> int:
        return self.slabs * self.slab.inputs

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the packed matrix, as uint8."""
        return self.panels, self.slabs, PANEL_TILES, self.slab.nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)


def matrices(request: MoeRequest) -> tuple[Matrix, Matrix]:
    """Return the gate-and-up matrix, padded to match down's inputs, and the down matrix."""
    slab = _DENSE_SLAB if request.format == "dense" else slab_for(request)
    hidden, inner = request.hidden, request.intermediate
    down = Matrix(slab, divide_up(hidden, PANEL_ROWS), divide_up(inner, slab.inputs))
    return Matrix(slab, 2 * down.inputs // PANEL_ROWS, divide_up(hidden, slab.inputs)), down


def has_row_scales(request: MoeRequest) -> bool:
    return request.format not in ("dense", "int4")


def bank_specs(request: MoeRequest) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Return an expert's dtype and shape in each bank: gate and up, down, and any row scales."""
    both = matrices(request)
    scales = [(torch.float32, (matrix.rows,)) for matrix in both if has_row_scales(request)]
    return [*((torch.uint8, matrix.shape) for matrix in both), *scales]


def weight_bytes(request: MoeRequest, device: Device) -> int:
    return request.experts * sum(d.itemsize * math.prod(shape) for d, shape in bank_specs(request))


def workspace(request: MoeRequest, device: Device) -> int:
    """Count the larger of a call's buffers and the temporaries of packing.

    A call holds every route's intermediate values and outputs, and copies of x and the result.
    """
    gate_up, down = matrices(request)
    route = 2 * (down.inputs + down.rows) + _ROUTE_BYTES
    call = request.max_rows * (request.top_k * route + 4 * down.rows)
    return max(call, 4 * max(PACKED_AT_ONCE, gate_up.nbytes, down.nbytes))
