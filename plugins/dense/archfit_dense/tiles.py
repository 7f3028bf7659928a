"""Tile choice, as pure functions of the shape and the device."""

import attrs

from core import Device
from core.ops import GemmRequest

SKINNY_ROWS = (16, 32, 64)
SHARED_MEMORY = 96 * 1024


@attrs.frozen
class Tile:
    n: int
    k: int
    warps: int = 4
    stages: int = 1
    parts: int = 1
    ahead: int = 0
    early: bool = False
    pre: bool = False
    limit: int = 1 << 30
    evict: str = ""


def gemv_tile(request: GemmRequest, device: Device) -> Tile:
    return Tile(
        4,
        1024,
        ahead=2 * request.in_features
        if device.has_dependent_launch and request.in_features % 8 == 0
        else 0,
    )


def skinny_tile(request: GemmRequest, device: Device, rows: int) -> Tile:
    return Tile(64, 128, stages=4, parts=4 if request.out_features < 4096 else 1)


def workspace(request: GemmRequest, device: Device) -> int:
    return 0
