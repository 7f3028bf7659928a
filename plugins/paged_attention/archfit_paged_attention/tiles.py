"""Tile choice and what follows from it, as pure functions of the shape and the device."""

from collections.abc import Iterator

import attrs

from core import Device
from core.ops import AttentionRequest

MAX_HEAD_DIM = 256
MAX_GROUP = 64
SHARED_MEMORY = 96 * 1024

_MAX_SPLITS = 64
_PROGRAMS_PER_SM = 2


@attrs.frozen
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The next size that tensor cores take."""
    return max(16, 1 << (size - 1).bit_length())


def decode_tile(request: AttentionRequest, device: Device) -> Tile:
    """Its queries are the heads that share one KV head."""
    keys = min(64, 8192 // padded(request.head_dim))
    return Tile(padded(request.heads // request.kv_heads), keys, warps=4, stages=3)


def prefill_tile(request: AttentionRequest, device: Device) -> Tile:
    dim = padded(request.head_dim)
    if device.shared_memory >= 200 * 1024:
        return Tile(128, 64, warps=8, stages=2 if dim > 128 else 3)
    return Tile(64, 32 if dim > 128 else 64, warps=4, stages=2)


def decode_splits(request: AttentionRequest, device: Device, sequences: int) -> int:
    """Into how many parts decode cuts each context, so that few sequences still fill the card.

    The count is rounded up first: a batch then rounds alike with and without a graph's padding.
    """
    programs = (1 << (sequences - 1).bit_length()) * request.kv_heads
    wanted = max(1, _PROGRAMS_PER_SM * device.multiprocessors // programs)
    return min(1 << (wanted.bit_length() - 1), _MAX_SPLITS)


def limits(request: AttentionRequest, device: Device) -> Iterator[str]:
    if request.head_dim > MAX_HEAD_DIM:
        yield f"takes heads up to {MAX_HEAD_DIM} wide, not {request.head_dim}"
    if (group := request.heads // request.kv_heads) > MAX_GROUP:
        yield f"takes up to {MAX_GROUP} query heads per KV head, not {group}"


def workspace(request: AttentionRequest, device: Device) -> int:
    """Decode's partial results in float32, were every row a sequence."""
    parts = max(request.max_rows, _PROGRAMS_PER_SM * device.multiprocessors // request.kv_heads)
    return 4 * parts * request.heads * (request.head_dim + 1)
