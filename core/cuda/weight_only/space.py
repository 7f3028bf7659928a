"""Which tactics a shape can have on a device."""

import itertools
from collections.abc import Iterator

from core.cuda.weight_only.tactic import (
    CHUNK_INPUTS,
    CUBLAS,
    MOST_STAGE_CHUNKS,
    TILE_ROWS,
    Tactic,
    divide_up,
)
from core.device import Device
from core.ops import GemmRequest


def candidates(request: GemmRequest, device: Device, rows: int, chunk_bytes: int) -> list[Tactic]:
    tokens = min(1 << (rows - 1).bit_length(), 64)
    return [Tactic("mma", tokens, 4, 1, 2, 1, 1, 1)] + [CUBLAS] * (rows > 256)
