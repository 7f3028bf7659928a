"""The Hopper kernels' limits, and the launch shapes of the GEMM for 2 to 64 rows.

The sizes were swept on an H200, within a model's decode step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_dense.hopper.gemv_shape import MAX_INPUTS
from core import Device
from core.cuda.sizes import divide_up
from core.ops import GemmRequest

SHARED_MEMORY = 113 * 1024
"""An SM fits two blocks: both of one GEMM, or one of a GEMM that is ending and one of the next."""

TOKENS = (8, 16, 32, 64)

_MIN_ROWS, _MAX_ROWS, _MAX_SPLIT = 64, 80, 4
_MIN_PART = 256  # inputs
_STAGE_ROW_BYTES, _BARRIER_BYTES = 256, 256


class GemmShape(NamedTuple):
    """The macros of the GEMM kernel, which block.cuh explains."""

    rows: int
    tokens: int
    split: int
    stages: int
    shared: int


def gemm_shape_for(request: GemmRequest, device: Device, tokens: int) -> GemmShape:
    """Choose the shape. A narrow weight is split along K until nearly every SM has a block."""
    outputs, places = request.out_features, device.multiprocessors
    split, most = 1, min(_MAX_SPLIT, request.in_features // _MIN_PART)
    while 2 * split <= most and outputs * split < _MIN_ROWS * (places - _MAX_SPLIT):
        split *= 2
    if split > 2:  # A cluster must fit within one GPC.
        places = max(places // 16 * 16, split)
    blocks = places * divide_up(outputs * split, places * _MAX_ROWS)
    rows = max(_MIN_ROWS, 16 * divide_up(outputs * split, 16 * blocks))
    stage = (rows + tokens) * _STAGE_ROW_BYTES
    stages = (SHARED_MEMORY - _BARRIER_BYTES) // stage
    return GemmShape(rows, tokens, split, stages, stages * stage + _BARRIER_BYTES)


def limits(request: GemmRequest, device: Device) -> Iterator[str]:
    if request.in_features % 8:
        yield f"takes a multiple of 8 inputs, not {request.in_features}"
    if request.in_features > MAX_INPUTS:
        yield f"takes up to {MAX_INPUTS} inputs, not {request.in_features}"
