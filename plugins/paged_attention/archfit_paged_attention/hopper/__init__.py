"""Decode in CUDA for sm_90a: limits and shapes, as pure functions of sizes and the device."""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_paged_attention import tiles
from core import Device
from core.cuda.sizes import power_of_two_down, power_of_two_up
from core.ops import AttentionRequest

PAGE_SIZE = 16
TILE_HEADS = 8
RINGS_BYTES = 96 * 1024  # of all of a block's warps
SHARED_MEMORY = RINGS_BYTES + 5 * 1024  # and the widest queries


class Shape(NamedTuple):
    warps: int
    """Of a block of the sweep. They divide its shared memory."""

    blocks: int
    """For each SM."""

    at_once: int
    """Parts that the join reads together."""

    prefetches: bool
    """Whether a warp keeps one more page on its way into L2. That slows large batches down."""


# Swept on an H200. With few contexts each has many parts, and joining those is what takes long.
FEW = Shape(warps=6, blocks=1, at_once=32, prefetches=True)
MANY = Shape(warps=3, blocks=2, at_once=16, prefetches=False)


def divide(device: Device, tiles: int, sequences: int) -> tuple[Shape, int]:
    """The shape, and the most parts of a context.

    The count is rounded up first: a batch then rounds alike with and without a graph's padding.
    """
    contexts = tiles * power_of_two_up(sequences)
    shape = FEW if 8 * contexts <= device.multiprocessors else MANY
    parts = max(1, shape.blocks * device.multiprocessors // contexts)
    return shape, power_of_two_down(parts)


def limits(request: AttentionRequest, device: Device) -> Iterator[str]:
    if request.head_dim not in (64, 128, 256):
        yield f"takes heads 64, 128 or 256 wide, not {request.head_dim}"
    else:
        yield from tiles.limits(request, device)  # of the prefill
    if request.page_size != PAGE_SIZE:
        yield f"takes pages of {PAGE_SIZE} tokens, not {request.page_size}"
