"""How the product of one row is divided, as a pure function of sizes and the device.

The sizes were swept on an H200, within a model's decode step.
"""

from typing import NamedTuple

from core import Device
from core.cuda.sizes import WARP, divide_up
from core.ops import GemmRequest

MOST_INPUTS = 32768
"""A block holds them all in registers."""

_RINGS_BYTES = 90 * 1024
"""Over a third of an SM's: large products were slower with room for a third block."""

_WARPS, _MOST_PIECES, _MOST_RESULTS = 8, 5, 128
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
        return WARP * self.segments * self.groups


def row_shape_for(request: GemmRequest, device: Device) -> tuple[RowShape, int]:
    """The shape, and the number of blocks: whole waves, unless warps would then have no row."""
    per_lane = divide_up(request.in_features, 8 * WARP)
    segments = divide_up(per_lane, _MOST_PIECES)
    pieces, groups = divide_up(per_lane, segments), max(1, _WARPS // segments)
    warps = segments * groups

    paired, wave = 2 if request.swiglu else 1, 2 * device.multiprocessors
    results = request.out_features // paired
    waves = divide_up(results, wave * _MOST_RESULTS)
    blocks = min(waves * wave, results, divide_up(request.out_features, groups))
    rows = paired * divide_up(results, blocks)

    stage, sums = 16 * pieces * warps * WARP, 16 * divide_up((rows + 1) * segments, 4)
    stages = min(_RINGS_BYTES // stage, divide_up(rows, groups))
    resident = 2 if 2 * warps <= _WARPS_PER_SM else 1
    return RowShape(segments, groups, pieces, stages, rows, resident, stages * stage + sums), blocks
