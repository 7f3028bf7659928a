"""The sizes of the banks that kernels/bank.cuh describes, and of what a call holds."""

import math
from typing import NamedTuple

import torch

from core import Device
from core.cuda.sizes import divide_up
from core.cuda.weight_only import NVFP4_SLAB, Slab, int4_slab
from core.ops import MoeRequest

TILE_ROWS, PANEL_TILES = 16, 8
PANEL_ROWS = TILE_ROWS * PANEL_TILES

PACKED_AT_ONCE = 2**25
"""Bytes of a bank, or else one expert."""

_SLABS = {
    "dense": Slab(2048),
    "fp8": Slab(1024, decoded={torch.float16: 2.0**-8, torch.bfloat16: 1.0}),
    "nvfp4": NVFP4_SLAB,
}
_ROUTE_BYTES = 32  # its id, its share, its place in the order, and at worst a group


class Matrix(NamedTuple):
    """One of an expert's two."""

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
        """In bytes."""
        return self.panels, self.slabs, PANEL_TILES, self.slab.nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)


def matrices(request: MoeRequest) -> tuple[Matrix, Matrix]:
    """Gate and up, with as many results as the other has inputs; and down."""
    slab = int4_slab(request) if request.format == "int4" else _SLABS[request.format]
    hidden, inner = request.hidden, request.intermediate
    down = Matrix(slab, divide_up(hidden, PANEL_ROWS), divide_up(inner, slab.inputs))
    return Matrix(slab, 2 * down.inputs // PANEL_ROWS, divide_up(hidden, slab.inputs)), down


def has_row_scales(request: MoeRequest) -> bool:
    return request.format in ("fp8", "nvfp4")


def bank_forms(request: MoeRequest) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """An expert's part of each: gate and up, down, and then their row scales if there are any."""
    both = matrices(request)
    scales = [(torch.float32, (matrix.rows,)) for matrix in both if has_row_scales(request)]
    return [*((torch.uint8, matrix.shape) for matrix in both), *scales]


def weight_bytes(request: MoeRequest, device: Device) -> int:
    return request.experts * sum(d.itemsize * math.prod(shape) for d, shape in bank_forms(request))


def workspace(request: MoeRequest, device: Device) -> int:
    """Every route's inner values and outputs, with copies of x and the result; or packing's."""
    gate_up, down = matrices(request)
    route = 2 * (down.inputs + down.rows) + _ROUTE_BYTES
    call = request.max_rows * (request.top_k * route + 4 * down.rows)
    return max(call, 4 * max(PACKED_AT_ONCE, gate_up.nbytes, down.nbytes))
