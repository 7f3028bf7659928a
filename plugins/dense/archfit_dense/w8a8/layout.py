"""The host's side of layout.cuh: the operands' sizes, and packing the weights."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from core import Device
from core.cuda.bands import BAND_ROWS
from core.cuda.sizes import divide_up
from core.cuda.weight_only import row_scales
from core.ops import Fp8BlockWeight, Fp8Weight, GemmRequest

STEP_INPUTS, STRIP_ROWS, PANEL_ROWS = 128, 32, 128
LINE_BYTES = STEP_INPUTS + 4
"""A row's part of a step, with its scale."""

_MAX_INPUTS = 2**16  # that a block can hold in its registers to round them
_MOST_PADDING = 256  # rows: a pair of the widest tiles
_PACKED_AT_ONCE = 2**24
_LARGEST_BLOCK_SCALE = 2**15  # the top of float16's range, which leaves most room below


def limits(request: GemmRequest, device: Device) -> Iterator[str]:
    if request.format == "fp8_block" and request.group_size != STEP_INPUTS:
        yield f"takes blocks of {STEP_INPUTS} inputs, not {request.group_size or 'a whole row'}"
    if request.in_features > _MAX_INPUTS:
        yield f"takes up to {_MAX_INPUTS} inputs, not {request.in_features}"


def grid(request: GemmRequest) -> tuple[int, int]:
    """Return how many panels the matrix has, and how many steps each panel."""
    return divide_up(request.out_features, PANEL_ROWS), divide_up(request.in_features, STEP_INPUTS)


def weight_bytes(request: GemmRequest, device: Device) -> int:
    panels, steps = grid(request)
    step_bytes = STEP_INPUTS + 2 * (request.format == "fp8_block")
    return panels * PANEL_ROWS * (steps * step_bytes + 4)


def workspace(request: GemmRequest, device: Device) -> int:
    """Count the larger of the temporaries of a call and those of packing.

    A call holds a band's rounded rows, and copies of x and the residual if they are not aligned.
    """
    (panels, steps), rows = grid(request), min(request.max_rows, BAND_ROWS)
    call = (rows + _MOST_PADDING) * steps * LINE_BYTES + 2 * rows * steps * STEP_INPUTS
    if request.residual:
        call += 2 * request.max_rows * panels * PANEL_ROWS
    packing = 3 * min(_panels_at_once(steps), panels) * PANEL_ROWS * steps * LINE_BYTES
    return max(call, packing + (32 + 4 * steps) * request.out_features)


def pack(
    request: GemmRequest, weight: Fp8Weight | Fp8BlockWeight
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the packed values, as uint8, the row scales, and any block scales.

    Block scales in float32 would take 3% of the matrix. In float16 they are exact if they were
    stored in 16 bits or as powers of two, and else within 2^-11.
    """
    (panels, steps), values = grid(request), weight.values.view(torch.uint8)
    strips = values.new_empty((panels, steps, PANEL_ROWS // STRIP_ROWS, 4, 8, 8, 16))
    of_rows, of_blocks = row_scales(weight), None
    if isinstance(weight, Fp8BlockWeight):
        of_rows /= _LARGEST_BLOCK_SCALE
        of_blocks = of_rows.new_empty((panels, steps, PANEL_ROWS), dtype=torch.float16)
    order = in_packed_order(request, torch.arange(len(values), device=values.device))
    pieces = torch.arange(8, device=values.device)
    at_once = _panels_at_once(steps)
    for first in range(0, panels, at_once):
        some = slice(first, first + at_once)
        rows = order[some.start * PANEL_ROWS : some.stop * PANEL_ROWS]
        spare = -len(rows) % PANEL_ROWS
        if of_blocks is not None:
            relative = F.pad(weight.scales[rows] / of_rows[rows, None], (0, 0, 0, spare))
            of_blocks[some] = relative.unflatten(0, (-1, PANEL_ROWS)).mT
        padded = F.pad(values[rows], (0, -values.shape[1] % STEP_INPUTS, 0, spare))
        # Its axes are the panel, strip, g, i, step, piece and value, for a strip's row 4 * g + i.
        lines = padded.view(-1, PANEL_ROWS // STRIP_ROWS, 8, 4, steps, 8, 16)
        for g in range(8):
            strips[some, :, :, :, g] = lines[:, :, g, :, :, pieces ^ g].permute(0, 3, 1, 2, 4, 5)
    return strips, F.pad(of_rows[order], (0, -len(order) % PANEL_ROWS)), of_blocks


def in_packed_order(request: GemmRequest, values: Tensor) -> Tensor:
    """Reorder a value for each row of the matrix, so that gate and up alternate."""
    return values.view(2, -1).T.flatten() if request.swiglu else values


def _panels_at_once(steps: int) -> int:
    return divide_up(_PACKED_AT_ONCE, PANEL_ROWS * steps * STEP_INPUTS)
