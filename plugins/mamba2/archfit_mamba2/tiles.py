"""Tile choice and what follows from it, as pure functions of the shape and the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from core import Device
from core.cuda.sizes import power_of_two_up
from core.ops import RecurrenceRequest

MIN_HEAD_SIZE = 8
"""With fewer values, one head's cancellation in 16 bits can spoil a whole normalized row."""

MAX_STATE_SIZE = 256
MAX_CONV_WIDTH = 16
MAX_GROUP_WIDTH = 16384


class Tile(NamedTuple):
    """How much one program takes, along the axis that its kernel splits."""

    size: int
    warps: int


DRAFT_CHANNELS = Tile(256, warps=4)
"""Channels per program of the convolution of drafts."""


class PrefillTiles(NamedTuple):
    chunk: int
    """The number of tokens that are taken at once."""

    channels: Tile
    """Channels per program of the convolution."""

    rows: Tile
    """Rows of a head's state per program of the scan."""

    stages: int


def is_chunked(device: Device) -> bool:
    """Whether the scan goes by chunks, or else token by token.

    Chunks take more multiplications, which pays only on tensor cores, and Triton uses none before
    sm_80.
    """
    return device.capability is None or device.capability >= (8, 0)


def _takes_long_chunks(device: Device) -> bool:
    """The cards with this much shared memory also multiply straight from it.

    The others hold a chunk's B and C in registers, which longer chunks would spill.
    """
    return device.shared_memory > 200 * 1024


def wide_dtype(request: RecurrenceRequest) -> torch.dtype:
    """Return the dtype for the state as an operand, and for outputs before their norm.

    Nothing bounds either of them, so both need float32's range, which float16 lacks.
    """
    return torch.float32 if request.dtype == torch.float16 else request.dtype


def state_block(request: RecurrenceRequest) -> int:
    """Return the state size, padded to a cache line at least."""
    return max(32, power_of_two_up(request.key_dim))


def group_width(request: RecurrenceRequest) -> int:
    """Return the number of values that are normalized together."""
    return request.value_heads // request.key_heads * request.value_dim


def decode_tile(request: RecurrenceRequest, device: Device, sequences: int) -> Tile:
    """Return the rows of a head's state per decode program.

    Every program convolves its group's B and C for itself, so programs are small only where larger
    ones would leave multiprocessors idle. The number of sequences is rounded up first, so that a
    batch gives the same bits with and without a graph's padding.
    """
    few = request.value_heads * power_of_two_up(sequences) <= device.multiprocessors
    rows = (2048 if few else 4096) // state_block(request)
    return Tile(min(rows, power_of_two_up(request.value_dim)), warps=4)


def verify_tile(request: RecurrenceRequest) -> Tile:
    """Return the rows of a head's state that a program with drafts, or a commit, holds at once."""
    rows = min(8192 // state_block(request), 64)
    return Tile(min(rows, power_of_two_up(request.value_dim)), warps=4)


def prefill_tiles(request: RecurrenceRequest, device: Device) -> PrefillTiles:
    """The tiles depend on no batch, so that no length of prompt compiles a kernel."""
    block, head = state_block(request), max(16, power_of_two_up(request.value_dim))
    channels = Tile(64, warps=4)
    if not is_chunked(device):
        # A thread holds 32 values of the state. With one warp, no sum crosses warps.
        return PrefillTiles(64, channels, Tile(min(1024 // block, head), warps=1), stages=1)
    budget = 32768 if _takes_long_chunks(device) else 16384  # the bytes of a chunk's B and C
    chunk = min(max(budget // (2 * block * wide_dtype(request).itemsize), 16), 64)
    return PrefillTiles(chunk, channels, Tile(min(32, head), warps=4), stages=3)


def norm_tile(request: RecurrenceRequest) -> Tile:
    """Return the groups per program of the gated norm."""
    block = power_of_two_up(group_width(request))
    return Tile(max(1, 1024 // block), warps=min(max(4, block // 512), 16))


def shared_memory(device: Device) -> int:
    if not is_chunked(device):
        return 16 * 1024
    return (128 if _takes_long_chunks(device) else 64) * 1024


def limits(request: RecurrenceRequest, device: Device) -> Iterator[str]:
    if not request.mamba2:
        yield "runs Mamba-2, not the gated delta rule"
        return
    if request.value_dim < MIN_HEAD_SIZE:
        yield f"takes heads of at least {MIN_HEAD_SIZE} values, not {request.value_dim}"
    if request.key_dim > MAX_STATE_SIZE:
        yield f"takes a state size up to {MAX_STATE_SIZE}, not {request.key_dim}"
    if request.conv_width > MAX_CONV_WIDTH:
        yield f"takes convolutions up to {MAX_CONV_WIDTH} wide, not {request.conv_width}"
    if (width := group_width(request)) > MAX_GROUP_WIDTH:
        yield f"takes groups of up to {MAX_GROUP_WIDTH} values, not {width}"


def workspace(request: RecurrenceRequest, device: Device, per_group: int = 0) -> int:
    """Count the convolved rows, two floats per head, and outputs too wide to be normed in place.

    `per_group` is the bytes that the scan adds for each token and group. With drafts the convolved
    rows are float32.
    """
    per_row = request.channels * request.dtype.itemsize + 8 * request.value_heads
    per_row += per_group * request.key_heads
    if request.draft_rows:
        per_row = max(per_row, 4 * request.channels)
    if (wide := wide_dtype(request)) != request.dtype:
        per_row += request.value_heads * request.value_dim * wide.itemsize
    return request.max_rows * per_row
