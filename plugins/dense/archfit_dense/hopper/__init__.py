"""The decode products in CUDA for sm_90a: their limits, and the shapes for several rows.

The sizes were swept on an H200, within a model's decode step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_dense.hopper.row_shape import MOST_INPUTS
from core import Device
from core.cuda.sizes import divide_up
from core.ops import GemmRequest

SHARED_MEMORY = 113 * 1024
"""Two blocks fit on an SM: of one product, or one that is ending and one of the next."""

TOKENS = (8, 16, 32, 64)

_LEAST_ROWS, _MOST_ROWS, _MOST_SPLIT = 64, 80, 4
_LEAST_PART = 256  # inputs
_STAGE_ROW_BYTES, _BARRIER_BYTES = 256, 256


class Shape(NamedTuple):
    """block.cuh says what the numbers mean."""

    rows: int
    tokens: int
    split: int
    stages: int
    shared: int


def shape_for(request: GemmRequest, device: Device, tokens: int) -> Shape:
    """A narrow weight is split along its inputs, until nearly every SM has a block."""
    outputs, places = request.out_features, device.multiprocessors
    split, most = 1, min(_MOST_SPLIT, request.in_features // _LEAST_PART)
    while 2 * split <= most and outputs * split < _LEAST_ROWS * (places - _MOST_SPLIT):
        split *= 2
    if split > 2:  # a cluster stays within one group of SMs
        places = max(places // 16 * 16, split)
    blocks = places * divide_up(outputs * split, places * _MOST_ROWS)
    rows = max(_LEAST_ROWS, 16 * divide_up(outputs * split, 16 * blocks))
    stage = (rows + tokens) * _STAGE_ROW_BYTES
    stages = (SHARED_MEMORY - _BARRIER_BYTES) // stage
    return Shape(rows, tokens, split, stages, stages * stage + _BARRIER_BYTES)


def limits(request: GemmRequest, device: Device) -> Iterator[str]:
    if request.in_features % 8:
        yield f"takes a multiple of 8 inputs, not {request.in_features}"
    if request.in_features > MOST_INPUTS:
        yield f"takes up to {MOST_INPUTS} inputs, not {request.in_features}"
