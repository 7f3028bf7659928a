"""Launch configurations and limits. The declaration imports this, so it needs no Triton."""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_paged_attention import tiles
from core import Device
from core.cuda.sizes import power_of_two_down, power_of_two_up
from core.ops import AttentionRequest

PAGE_SIZE = 16
TILE_HEADS = 8  # The most query heads that one thread block attends with.
KV_BUFFER_BYTES = 96 * 1024  # A block's warps share this equally for their ring buffers.
SHARED_MEMORY = KV_BUFFER_BYTES + 5 * 1024  # The extra bytes hold the widest queries.


class LaunchConfig(NamedTuple):
    warps: int
    """Warps per thread block of the split-KV kernel."""

    blocks: int
    """Thread blocks per SM."""

    merged_at_once: int
    """How many splits the merge kernel loads in one round."""

    prefetches: bool
    """Whether each warp prefetches one more page into L2. That slows large batches down."""


# These were tuned on an H200. In a small batch each context has many splits, and merging them is
# what takes long.
SMALL_BATCH = LaunchConfig(warps=6, blocks=1, merged_at_once=32, prefetches=True)
LARGE_BATCH = LaunchConfig(warps=3, blocks=2, merged_at_once=16, prefetches=False)


def plan_decode(device: Device, head_tiles: int, sequences: int) -> tuple[LaunchConfig, int]:
    """The launch configuration for a batch, and the most splits that a context gets.

    `head_tiles` is how many tiles of query heads a sequence has. The batch size is rounded up for
    the same reason as in `tiles.decode_splits`.
    """
    contexts = head_tiles * power_of_two_up(sequences)
    config = SMALL_BATCH if 8 * contexts <= device.multiprocessors else LARGE_BATCH
    splits = max(1, config.blocks * device.multiprocessors // contexts)
    return config, power_of_two_down(splits)


def limits(request: AttentionRequest, device: Device) -> Iterator[str]:
    if request.head_dim not in (64, 128, 256):
        yield f"takes heads 64, 128 or 256 wide, not {request.head_dim}"
    else:
        yield from tiles.limits(request, device)  # Prefill runs on the Triton kernels.
    if request.page_size != PAGE_SIZE:
        yield f"takes pages of {PAGE_SIZE} tokens, not {request.page_size}"
