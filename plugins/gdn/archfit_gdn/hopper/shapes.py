"""The Hopper kernels' limits and launch shapes, as pure functions of sizes and the device."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from archfit_gdn.tiles import CHUNK
from core import Device
from core.ops import RecurrenceRequest

SCAN_SHARED_MEMORY = 227 * 1024

_HEAD_DIM, _MAX_TAPS, _MAX_GROUP = 128, 4, 8


class DecodeShape(NamedTuple):
    """The macros of a kernel that has a block for each head, which state.cuh explains."""

    state: str
    warps: int
    row_lanes: int
    resident: int
    ahead: int = 0
    shared: int = 0


_STATE_BYTES = 4 * _HEAD_DIM**2

DECODE_SHAPES = {
    1: DecodeShape("RegisterState", warps=16, row_lanes=8, resident=1, ahead=2),
    16: DecodeShape("RegisterState", warps=4, row_lanes=16, resident=3, ahead=8),
    math.inf: DecodeShape("StagedState", 4, row_lanes=8, resident=3, shared=_STATE_BYTES),
}
"""Keyed by the most blocks per SM that each shape suits, as measured on an H200."""

VERIFY_SHAPES = {
    1: DecodeShape("RegisterState", warps=8, row_lanes=4, resident=1, ahead=2),
    math.inf: DecodeShape("RegisterState", warps=8, row_lanes=4, resident=2, ahead=0),
}
"""Keyed and measured likewise. Here and in commit, only `resident` and `ahead` may vary."""

COMMIT_SHAPE = DecodeShape("RegisterState", warps=8, row_lanes=4, resident=2, ahead=2)


def decode_shape(device: Device, heads: int, sequences: int) -> DecodeShape:
    """Choose the decode kernel's shape. All shapes give the same bits."""
    return _for_load(DECODE_SHAPES, device, heads * sequences)


def verify_tokens(draft_rows: int) -> int:
    """Return the room of the smallest verify kernel that takes so many rows a sequence."""
    return 4 if draft_rows <= 4 else 8


def verify_shape(device: Device, heads: int, sequences: int) -> DecodeShape:
    """Choose the verify kernel's shape. All shapes give the same bits."""
    return _for_load(VERIFY_SHAPES, device, heads * sequences)


def _for_load(shapes: Mapping[float, DecodeShape], device: Device, blocks: int) -> DecodeShape:
    load = blocks / device.multiprocessors
    return next(shape for most, shape in shapes.items() if load <= most)


def scan_split(device: Device, heads: int, tokens: int, longest: int) -> int:
    """Return the blocks per head: two if the GPU then takes about as long as the longest prompt."""
    return 2 if 2 * heads * tokens <= 1.25 * longest * device.multiprocessors else 1


def prepare_shared_memory(request: RecurrenceRequest) -> int:
    """Count Q, K, their inputs and the gates. Up to a group of four heads, an SM fits 4 blocks."""
    return (32 + 22) * 1024 + 2 * 4 * CHUNK * request.value_heads // request.key_heads


def planes(request: RecurrenceRequest) -> int:
    """Count the planes of `Prepared` in prepared.cuh. A token has one line in each."""
    return 4 * request.key_heads + 2 * request.value_heads


def limits(request: RecurrenceRequest, device: Device) -> Iterator[str]:
    for width in sorted({request.key_dim, request.value_dim} - {_HEAD_DIM}):
        yield f"takes heads {_HEAD_DIM} wide, not {width}"
    if request.conv_width > _MAX_TAPS:
        yield f"takes convolutions up to {_MAX_TAPS} wide, not {request.conv_width}"
    if (group := request.value_heads // request.key_heads) > _MAX_GROUP:
        yield f"takes up to {_MAX_GROUP} value heads per key head, not {group}"


def workspace(request: RecurrenceRequest, device: Device) -> int:
    """Count `Prepared` of prepared.cuh, and copies of qkv and z in case they are not aligned."""
    lines = planes(request) * CHUNK
    copies = request.channels + request.value_heads * request.value_dim
    return request.max_rows * (2 * (lines + copies) + 8 * request.value_heads)
