"""Launch configurations and limits. The declaration imports this, so it needs no Triton."""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_paged_attention import tiles
from core import Device
from core.cuda.sizes import divide_up, power_of_two_down, power_of_two_up
from core.ops import AttentionRequest, Batch

PAGE_SIZE = 16
TILE_HEADS = 8  # The most query heads that one thread block attends with.
KV_BUFFER_BYTES = 96 * 1024  # A block's warps share this equally for their ring buffers.
SHARED_MEMORY = 225 * 1024  # Prefill needs the most, for heads of 256.

_LEAST_SPLIT_TOKENS = 512  # A shorter split of a prefill would not pay for merging.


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


def decode_configs(request: AttentionRequest) -> tuple[LaunchConfig, LaunchConfig]:
    """Those for a small batch and for a large one."""
    if request.head_dim > tiles.WIDE_HEAD_DIM:
        # The buffers hold only three pages, and each warp needs one.
        return SMALL_BATCH._replace(warps=3), LARGE_BATCH
    return SMALL_BATCH, LARGE_BATCH


def head_tiles(request: AttentionRequest) -> int:
    """How many tiles of query heads a sequence has."""
    return request.kv_heads * divide_up(request.heads // request.kv_heads, TILE_HEADS)


def plan_decode(
    request: AttentionRequest, device: Device, sequences: int
) -> tuple[LaunchConfig, int]:
    """The launch configuration for a batch, and the most splits that a context gets.

    The batch size is rounded up for the same reason as in `tiles.decode_splits`.
    """
    contexts = head_tiles(request) * power_of_two_up(sequences)
    small, large = decode_configs(request)
    config = small if 8 * contexts <= device.multiprocessors else large
    splits = max(1, config.blocks * device.multiprocessors // contexts)
    return config, power_of_two_down(splits)


class PrefillTile(NamedTuple):
    consumers: int
    """Warpgroups that multiply. Each has 64 rows, and a row is one query head of one token."""

    keys: int
    """How many keys it multiplies at once."""

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    def shared_bytes(self, head_dim: int) -> int:
        """The queries, two stages of keys and of values, and their barriers."""
        return 2 * head_dim * (self.rows + 4 * self.keys) + 64


PREFILL_TILES = {64: PrefillTile(3, 128), 128: PrefillTile(3, 128), 256: PrefillTile(2, 80)}
"""By the width of a head. These were tuned on an H200.

A warpgroup's registers cannot hold the sums of heads of 512, so Triton's kernel prefills those.
"""


def prefill_splits(request: AttentionRequest, device: Device, batch: Batch) -> int:
    """How many splits the prompts' contexts get: as many as it takes to fill the card."""
    prompts, rows = batch.spans[batch.decodes :], PREFILL_TILES[request.head_dim].rows
    group = request.heads // request.kv_heads
    blocks = request.kv_heads * sum(divide_up(span.count * group, rows) for span in prompts)
    context = max(span.start + span.count for span in prompts)
    attended = min(context, request.window or context)
    return max(1, min(device.multiprocessors // blocks, attended // _LEAST_SPLIT_TOKENS))


def workspace(request: AttentionRequest, device: Device) -> int:
    """Decode's partial outputs, or those of a split prefill, or an aligned copy of the gate."""
    if request.head_dim not in PREFILL_TILES:
        return tiles.workspace(request, device)
    rows = device.multiprocessors * PREFILL_TILES[request.head_dim].rows
    gate = 2 * request.max_rows * request.heads * request.head_dim * request.gated
    return max(tiles.workspace(request, device), 4 * rows * (request.head_dim + 1) + gate)


def limits(request: AttentionRequest, device: Device) -> Iterator[str]:
    if request.head_dim not in (64, 128, 256, 512):
        yield f"takes heads 64, 128, 256 or 512 wide, not {request.head_dim}"
    else:
        yield from tiles.limits(request, device)  # Prefill writes the cache with a Triton kernel.
    if request.scale <= 0:
        yield f"takes a positive scale, not {request.scale}"
    if request.page_size != PAGE_SIZE:
        yield f"takes pages of {PAGE_SIZE} tokens, not {request.page_size}"
