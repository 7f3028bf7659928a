"""Which path a call takes and in what shape, as pure functions of sizes and the device."""

import math
from typing import NamedTuple

from archfit_moe_fused.layout import PANEL_TILES, Matrix, matrices
from core import ArchfitError, Device
from core.cuda.sizes import RESERVED_BYTES, divide_up
from core.cuda.weight_only import Slab
from core.ops import MoeRequest

_UNLIMITED = 2**31
_MAX_DIRECT_ROUTES = 32
_MAX_STAGE_CHUNKS, _MAX_STAGES = 4, 12
_MAX_REPEATED = 0.04
_LINE_BYTES = 128  # a token's part of a chunk
_BARRIER_BYTES = 256
_ALLOCATION_BYTES = 128


class Split(NamedTuple):
    """The macros of the direct path's kernel, which kernels/direct.cu explains."""

    parts: int
    warps: int
    ahead: int
    resident: int


class Tile(NamedTuple):
    """The macros of the grouped path's kernel, which kernels/block.cuh explains."""

    tokens: int
    granule: int
    panels: int
    producer_warps: int = 4
    resident: int = 1
    wgmma: bool = False
    stage_slabs: int = 0
    stages: int = 0

    def stage_bytes(self, slab: Slab) -> int:
        weights = self.panels * PANEL_TILES * slab.nbytes
        return self.stage_slabs * (weights + slab.chunks * self.tokens * _LINE_BYTES)

    def shared_bytes(self, device: Device) -> int:
        """Claim a block's whole share of an SM, so that no SM gets more than `resident` blocks."""
        units = (device.shared_memory + RESERVED_BYTES) // _ALLOCATION_BYTES // self.resident
        return units * _ALLOCATION_BYTES - RESERVED_BYTES


Shape = tuple[Split, Split] | Tile
"""The direct path's splits (of gate and up, then of down), or the grouped path's tile."""


def shapes_for(request: MoeRequest, device: Device) -> dict[float, Shape]:
    """Return the shapes that the request can reach, keyed by the most rows that each takes."""
    shapes: dict[float, Shape] = {}
    options: list[tuple[int, Shape]] = [*splits_for(request), *tiles_for(request, device)]
    for most, shape in options:
        if most >= request.max_rows:
            break
        if most > max(shapes, default=0):
            shapes[most] = shape
    return shapes | {math.inf: shape}


def splits_for(request: MoeRequest) -> list[tuple[int, tuple[Split, Split]]]:
    """Return the direct path's pairs of splits, each with the most rows that it suits.

    For one token, down has about a block per SM, which loads all its weights while gate and up is
    ending. With four experts per route, about one route in eight repeats another's expert, and from
    there on sorting pays.
    """
    gate_up, down = matrices(request)

    def split(matrix: Matrix, routes: int, warps: int, ahead: int, resident: int = 1) -> Split:
        parts = max(1, warps // routes)
        chunks = divide_up(matrix.slabs * matrix.slab.chunks, parts)
        return Split(parts, min(parts * routes, warps), min(chunks, ahead), resident)

    first, top_k = split(gate_up, 1, warps=4, ahead=4), request.top_k
    few = min(request.experts // 4, _MAX_DIRECT_ROUTES) // top_k
    return [
        (1, (first, split(down, top_k, warps=16, ahead=6))),
        (few, (first, split(down, top_k, warps=8, ahead=6, resident=2))),
    ]


def tiles_for(request: MoeRequest, device: Device) -> list[tuple[int, Tile]]:
    """Return the grouped path's tiles, each with the most rows that it suits.

    A tile suits a batch while most experts have only one group.

    The narrowest tile is bound by decoding its weights, so it puts as many warps on an SM as fit.
    """
    narrow = Tile(tokens=16, granule=8, panels=1, producer_warps=1)
    by_mean_routes = {
        8: [narrow._replace(resident=resident) for resident in (4, 3, 2, 1)],
        20: [Tile(tokens=32, granule=8, panels=2)],
    }
    if device.arch == "sm_90":
        by_mean_routes[44] = [Tile(tokens=64, granule=32, panels=2, wgmma=True)]
        by_mean_routes[_UNLIMITED] = [Tile(tokens=160, granule=32, panels=2, wgmma=True)]
    else:
        by_mean_routes[_UNLIMITED] = [Tile(tokens=128, granule=32, panels=1)]
    return [
        (mean * request.experts // request.top_k, _with_stages(tiles, request, device))
        for mean, tiles in by_mean_routes.items()
    ]


def _with_stages(options: list[Tile], request: MoeRequest, device: Device) -> Tile:
    """Return the first tile whose pipeline fits, with the longest stages that leave it enough."""
    both = matrices(request)
    slab = both[0].slab

    def suits(slabs: int) -> bool:
        """A last stage that is not full repeats some slabs, which pays only if they are few."""
        repeats_few = all(-each.slabs % slabs <= each.slabs * _MAX_REPEATED for each in both)
        return repeats_few and slabs * slab.chunks <= _MAX_STAGE_CHUNKS

    for option in options:
        for slabs in filter(suits, (4, 2, 1)):
            tile = option._replace(stage_slabs=slabs)
            stages = (tile.shared_bytes(device) - _BARRIER_BYTES) // tile.stage_bytes(slab)
            if stages >= (2 if slabs == 1 or tile.resident > 1 else 3):
                return tile._replace(stages=min(stages, _MAX_STAGES))
    raise ArchfitError(f"{device} has too little shared memory for {request}")
