"""The launch shape of the GEMV, as a pure function of sizes and the device.

The sizes were swept on an H200, within a model's decode step.
"""

from typing import NamedTuple

from core import Device
from core.cuda.sizes import WARP, divide_up
from core.ops import GemmRequest

MAX_INPUTS = 32768
"""The limit on K, since a block holds all of x in registers."""

_RINGS_BYTES = 90 * 1024
"""Over a third of an SM's shared memory, since large GEMVs were slower with three blocks per SM."""

_WARPS, _MAX_PIECES, _MAX_RESULTS = 8, 5, 128
_WARPS_PER_SM = 24  # with the 80 registers that a thread needs


class GemvShape(NamedTuple):
    """The macros of the GEMV kernel, which gemv.cu and segment.cuh explain."""

    segments: int
    groups: int
    pieces: int
    stages: int
    rows: int
    resident: int
    """Blocks that an SM must have registers for."""

    shared: int
    admits_early: bool
    """Whether the next kernel may start loading its weights before this one has its input.

    Small products with a norm allow it, since a large one of the same input often follows them.
    After a router, which has no norm, it slowed the step.
    """

    @property
    def threads(self) -> int:
        return WARP * self.segments * self.groups


def gemv_shape_for(request: GemmRequest, device: Device) -> tuple[GemvShape, int]:
    """Return the shape and the block count, which fills whole waves unless warps would idle."""
    per_lane = divide_up(request.in_features, 8 * WARP)
    segments = divide_up(per_lane, _MAX_PIECES)
    pieces, groups = divide_up(per_lane, segments), max(1, _WARPS // segments)
    warps = segments * groups

    paired, wave = 2 if request.swiglu else 1, 2 * device.multiprocessors
    results = request.out_features // paired
    waves = divide_up(results, wave * _MAX_RESULTS)
    blocks = min(waves * wave, results, divide_up(request.out_features, groups))
    rows = paired * divide_up(results, blocks)

    stage, sums = 16 * pieces * warps * WARP, 16 * divide_up((rows + 1) * segments, 4)
    stages = min(_RINGS_BYTES // stage, divide_up(rows, groups))
    resident = 2 if 2 * warps <= _WARPS_PER_SM else 1
    shared = stages * stage + sums
    early = request.norm is not None and 2 * blocks <= device.multiprocessors
    return GemvShape(segments, groups, pieces, stages, rows, resident, shared, early), blocks
