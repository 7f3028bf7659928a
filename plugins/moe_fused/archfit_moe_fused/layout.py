"""The sizes of the banks that kernels/bank.cuh describes, and of what a call holds."""

import math
from typing import NamedTuple

import torch

from core import Device
from core.cuda.sizes import divide_up
from core.cuda.weight_only import NVFP4_SLAB, Slab, slab_for
from core.ops import MoeRequest

TILE_ROWS, PANEL_TILES = 16, 8
PANEL_ROWS = TILE_ROWS * PANEL_TILES

PACKED_AT_ONCE = 2**25
"""How many bytes of a bank are packed at a time. It is always at least one expert."""

_MXFP4_BYTES = NVFP4_SLAB.nbytes - 32
_OWN_SLABS = {
    "dense": Slab(2048),
    # Its header builds on NVFP4's, which is what SLAB_BYTES must then describe.
    "mxfp4": NVFP4_SLAB._replace(
        nbytes=_MXFP4_BYTES,
        defines={"SLAB_BYTES": NVFP4_SLAB.nbytes, "MXFP4_SLAB_BYTES": _MXFP4_BYTES},
    ),
}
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
    slab = _OWN_SLABS.get(request.format) or slab_for(request)
    hidden, inner = request.hidden, request.intermediate
    down = Matrix(slab, divide_up(hidden, PANEL_ROWS), divide_up(inner, slab.inputs))
    panels = divide_up((1 + request.is_gated) * down.inputs, PANEL_ROWS)
    return Matrix(slab, panels, divide_up(hidden, slab.inputs)), down


def intermediate_width(request: MoeRequest) -> int:
    """How many values a route has between the two GEMMs, padding included."""
    return matrices(request)[0].rows // (1 + request.is_gated)


def has_row_scales(request: MoeRequest) -> bool:
    return request.format not in ("dense", "int4")


def bank_specs(request: MoeRequest) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """Return an expert's dtype and shape in each bank.

    They come in pairs, for gate and up and for down: the slabs, any row scales, and any biases.
    """
    both = matrices(request)
    by_row = [(torch.float32, (matrix.rows,)) for matrix in both]
    slabs = [(torch.uint8, matrix.shape) for matrix in both]
    return [*slabs, *by_row * has_row_scales(request), *by_row * request.biases]


def weight_bytes(request: MoeRequest, device: Device) -> int:
    return request.experts * sum(d.itemsize * math.prod(shape) for d, shape in bank_specs(request))


def workspace(request: MoeRequest, device: Device) -> int:
    """Count the larger of a call's buffers and the temporaries of packing.

    A call holds every route's intermediate values and outputs, and copies of x and the result.
    """
    gate_up, down = matrices(request)
    route = 2 * (intermediate_width(request) + down.rows) + _ROUTE_BYTES
    call = request.max_rows * (request.top_k * route + 4 * down.rows)
    copies = 4 + (request.format == "mxfp4")  # It is packed as NVFP4 first.
    return max(call, copies * max(PACKED_AT_ONCE, gate_up.nbytes, down.nbytes))
