"""The layer in CUDA for sm_90a: limits and shapes, as pure functions of sizes and the device."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from archfit_gdn.tiles import CHUNK
from core import Device
from core.ops import RecurrenceRequest

SCAN_SHARED_MEMORY = 227 * 1024

_HEAD_DIM, _MOST_TAPS, _LARGEST_GROUP = 128, 4, 8


class DecodeShape(NamedTuple):
    """memory.cuh says what the numbers mean."""

    memory: str
    warps: int
    row_lanes: int
    resident: int
    ahead: int = 0
    shared: int = 0


DECODE_SHAPES = {
    1: DecodeShape("DirectMemory", warps=16, row_lanes=8, resident=1, ahead=2),
    16: DecodeShape("DirectMemory", warps=4, row_lanes=16, resident=3, ahead=8),
    math.inf: DecodeShape("StagedMemory", 4, row_lanes=8, resident=3, shared=4 * _HEAD_DIM**2),
}
"""By the most blocks per SM that each suits, as swept on an H200."""


def decode_shape(device: Device, heads: int, sequences: int) -> DecodeShape:
    """All give the same bits."""
    load = heads * sequences / device.multiprocessors
    return next(shape for most, shape in DECODE_SHAPES.items() if load <= most)


def scan_split(device: Device, heads: int, tokens: int, longest: int) -> int:
    """Blocks for each head: two, if the card then takes about as long as the longest prompt."""
    return 2 if 2 * heads * tokens <= 1.25 * longest * device.multiprocessors else 1


def prepare_shared_memory(request: RecurrenceRequest) -> int:
    """Q, K, their inputs and the gates. Four blocks fit on an SM up to a group of four heads."""
    return (32 + 22) * 1024 + 2 * 4 * CHUNK * request.value_heads // request.key_heads


def planes(request: RecurrenceRequest) -> int:
    """Of what prepared.cuh describes. A token has a line in each."""
    return 4 * request.key_heads + 2 * request.value_heads


def limits(request: RecurrenceRequest, device: Device) -> Iterator[str]:
    for width in sorted({request.key_dim, request.value_dim} - {_HEAD_DIM}):
        yield f"takes heads {_HEAD_DIM} wide, not {width}"
    if request.conv_width > _MOST_TAPS:
        yield f"takes convolutions up to {_MOST_TAPS} wide, not {request.conv_width}"
    if (group := request.value_heads // request.key_heads) > _LARGEST_GROUP:
        yield f"takes up to {_LARGEST_GROUP} value heads per key head, not {group}"


def workspace(request: RecurrenceRequest, device: Device) -> int:
    """What prepared.cuh calls `Prepared`, and copies of qkv and z in case they are not aligned."""
    lines = planes(request) * CHUNK
    copies = request.channels + request.value_heads * request.value_dim
    return request.max_rows * (2 * (lines + copies) + 8 * request.value_heads)
