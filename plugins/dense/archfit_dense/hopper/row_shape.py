"""How the product of one row is divided, as a pure function of sizes and the device.

The sizes were swept on an H200, within a model's decode step.
"""

from math import ceil
from typing import NamedTuple

from core import Device
from core.ops import GemmRequest

MOST_INPUTS = 32768
"""A block holds them all in registers."""

_RINGS_BYTES = 90 * 1024
"""Over a third of an SM's: large products were slower with room for a third block."""

_WARP, _WARPS, _MOST_PIECES, _MOST_RESULTS = 32, 8, 5, 128
_WARPS_PER_SM = 24  # with the 80 registers that a thread needs


class RowShape(NamedTuple):
    """gemv.cu and segment.cuh say what the numbers mean."""

    segments: int
    groups: int
    pieces: int
    stages: int
    rows: int
    resident: int
    """Blocks that an SM must have registers for."""

    shared: int

    @property
    def threads(self) -> int:
        return _WARP * self.segments * self.groups


def row_shape_for(request: GemmRequest, device: Device) -> tuple[RowShape, int]:
    """The shape, and the number of blocks: whole waves, unless warps would then have no row."""
    per_lane = ceil(request.in_features / (8 * _WARP))
    segments = ceil(per_lane / _MOST_PIECES)
    pieces, groups = ceil(per_lane / segments), max(1, _WARPS // segments)
    warps = segments * groups

    paired, wave = 2 if request.swiglu else 1, 2 * device.multiprocessors
    results = request.out_features // paired
    waves = ceil(results / (wave * _MOST_RESULTS))
    blocks = min(waves * wave, results, ceil(request.out_features / groups))
    rows = paired * ceil(results / blocks)

    stage, sums = 16 * pieces * warps * _WARP, 16 * ceil((rows + 1) * segments / 4)
    stages = min(_RINGS_BYTES // stage, ceil(rows / groups))
    resident = 2 if 2 * warps <= _WARPS_PER_SM else 1
    return RowShape(segments, groups, pieces, stages, rows, resident, stages * stage + sums), blocks
