"""The shapes of packed matrices, how work on them is divided, and the memory that both take."""

import math
from typing import NamedTuple

from core import Device
from core.cuda.sizes import divide_up, round_up
from core.ops import GemmRequest, MoeRequest

# As in layout.cuh and product.cuh.
TILE = 32
STEP = 32
PASS_ROWS = 8
_ROUND_STEPS = 4
MAX_WARPS = 10
PARTIAL_BYTES = PASS_ROWS * TILE * 4

MAX_ROUTES = 2**14
"""The most routes in one launch. Sorting them is quadratic, and each needs a row of scratch."""

MAX_DIRECT_ROWS = 64
"""More rows go to cuBLAS: dequantizing and rereading a weight moves as many bytes as 8 passes."""

_DEQUANTIZED_VALUES = 2**25


def padded(inputs: int) -> int:
    return round_up(inputs, STEP)


class Tiling(NamedTuple):
    """A packed matrix: tiles of 32 outputs, each in steps of 32 inputs."""

    tiles: int
    steps: int
    groups: int

    @classmethod
    def of(cls, outputs: int, inputs: int, group_size: int | None) -> "Tiling":
        groups = inputs // (group_size or inputs)
        return cls(divide_up(outputs, TILE), divide_up(inputs, STEP), groups)

    @property
    def codes(self) -> tuple[int, ...]:
        """The shape of the codes, in int32."""
        return self.tiles, self.steps, TILE, STEP // 8

    def metadata(self, metadata_bytes: int) -> tuple[int, ...]:
        """The shape of the metadata, in uint8."""
        return self.tiles, self.groups, TILE, metadata_bytes

    def nbytes(self, metadata_bytes: int) -> int:
        return 4 * math.prod(self.codes) + math.prod(self.metadata(metadata_bytes))

    def parts(self, most: int = MAX_WARPS) -> int:
        """The fewest warps that get through a tile's inputs in as few rounds as `most` would.

        This fixes the order of a sum, so it must not depend on the batch.
        """
        rounds = divide_up(self.steps, _ROUND_STEPS)
        return divide_up(rounds, divide_up(rounds, most))

    @property
    def dequantized_tiles(self) -> int:
        """How many tiles are dequantized at a time for cuBLAS."""
        return min(self.tiles, max(1, _DEQUANTIZED_VALUES // (TILE * STEP * self.steps)))


def gemm_tiling(request: GemmRequest) -> Tiling:
    return Tiling.of(request.out_features, request.in_features, request.group_size)


def moe_tilings(request: MoeRequest) -> tuple[Tiling, Tiling]:
    """Return the tilings of W13 and W2. W13's outputs are padded to match W2's inputs."""
    hidden, inner, group_size = request.hidden, request.intermediate, request.group_size
    return Tiling.of(2 * padded(inner), hidden, group_size), Tiling.of(hidden, inner, group_size)


def gemm_weight_bytes(request: GemmRequest, device: Device, metadata_bytes: int) -> int:
    return gemm_tiling(request).nbytes(metadata_bytes)


def moe_weight_bytes(
    request: MoeRequest, device: Device, metadata_bytes: int, w13_reader: str
) -> int:
    return request.experts * sum(tiling.nbytes(metadata_bytes) for tiling in moe_tilings(request))


def gemm_workspace(request: GemmRequest, device: Device) -> int:
    """Count a copy of x in case it is strided, and the dequantized tiles."""
    weight_rows = (
        TILE * gemm_tiling(request).dequantized_tiles * (request.max_rows > MAX_DIRECT_ROWS)
    )
    return 2 * (request.max_rows + weight_rows) * padded(request.in_features)


def moe_workspace(request: MoeRequest, device: Device) -> int:
    """Count copies of x and the result, routing, the intermediate, and sorted routes' outputs."""
    row, routes = 2 * padded(request.hidden), request.max_rows * request.top_k
    routed = routes * (16 + 2 * padded(request.intermediate))
    return 2 * request.max_rows * row + routed + min(routes, MAX_ROUTES) * (4 + row)
