"""Launch configurations and limits. The declaration imports this, so it needs no Triton."""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_paged_attention import tiles
from core import Device
from core.cuda.sizes import divide_up, power_of_two_down, power_of_two_up
from core.ops import AttentionRequest, Batch

PAGE_SIZE = 16
WARP_QUERIES = 8  # How many queries one warp attends with in decode.
SHARED_MEMORY = 225 * 1024  # Prefill needs the most, for heads of 256.

_MOST_STAGES = 16


class LaunchConfig(NamedTuple):
    """How the two decode kernels are launched."""

    teams: int
    """Teams per thread block of the split-KV kernel. Each takes other pages of the split."""

    team_warps: int
    """Warps per team. They share their pages, and each takes other queries."""

    blocks: int
    """Thread blocks per SM."""

    merged_at_once: int
    """How many splits the merge kernel loads in one round."""

    merged_rows: int = 1
    """The most rows of a sequence that one thread block of the merge kernel takes."""

    spends_registers: bool = False
    """Whether the merge kernel takes enough registers to have all of a round's loads in flight."""

    prefetches: bool = False
    """Whether each team prefetches one more page into L2. That slows large batches down."""

    buffer_kib: int = 96
    """A block's teams share this equally for their ring buffers."""

    @property
    def warps(self) -> int:
        return self.teams * self.team_warps

    def tiles(self, request: AttentionRequest, rows: int) -> int:
        """How many thread blocks attend to each split of a sequence that has so many rows."""
        queries = rows * request.heads // request.kv_heads
        return request.kv_heads * divide_up(queries, self.team_warps * WARP_QUERIES)

    def rows_per_merge(self, rows: int) -> int:
        return max(n for n in range(1, self.merged_rows + 1) if rows % n == 0)

    def stages(self, request: AttentionRequest) -> int:
        """How many pages a ring buffer holds."""
        page = request.page_bytes // request.kv_heads
        return min(1024 * self.buffer_kib // (self.teams * page), _MOST_STAGES)

    def shared_bytes(self, request: AttentionRequest) -> int:
        """Each team's ring buffer, which its warps' results later replace, and the queries."""
        ring = self.stages(request) * request.page_bytes // request.kv_heads
        queries = self.team_warps * WARP_QUERIES
        results = 4 * queries * (request.head_dim + 6)
        return self.teams * max(ring, results) + 2 * queries * (request.head_dim + 8)

    def resident_blocks(self, request: AttentionRequest) -> int:
        """Two, unless an SM lacks the registers. The second may be another kernel's block."""
        most_warps = 8 if request.head_dim > tiles.WIDE_HEAD_DIM else 12
        return min(most_warps // self.warps, 2)


class LaunchConfigs(NamedTuple):
    """In a small batch each context has many splits, and merging them is what takes long.

    A medium batch is like a large one, but an SM has so few thread blocks of the merge kernel that
    they can spend registers.
    """

    small_batch: LaunchConfig
    medium_batch: LaunchConfig
    large_batch: LaunchConfig


def _configs(small: LaunchConfig, large: LaunchConfig) -> LaunchConfigs:
    return LaunchConfigs(small, large._replace(spends_registers=True), large)


_SMALL = LaunchConfig(
    teams=6, team_warps=1, blocks=1, merged_at_once=32, spends_registers=True, prefetches=True
)
_LARGE = LaunchConfig(teams=3, team_warps=1, blocks=2, merged_at_once=16)
DECODE_CONFIGS = _configs(_SMALL, _LARGE)
"""These were tuned on an H200."""

_MANY_ROWS = _LARGE._replace(merged_at_once=4, merged_rows=4)
VERIFY_CONFIGS = {
    1: _configs(_SMALL, _MANY_ROWS),
    2: _configs(
        _SMALL._replace(teams=4, team_warps=2, buffer_kib=192),
        _MANY_ROWS._replace(teams=2, team_warps=2),
    ),
    3: _configs(
        _SMALL._replace(teams=4, team_warps=3, buffer_kib=192),
        _MANY_ROWS._replace(teams=2, team_warps=3),
    ),
    4: _configs(
        _SMALL._replace(teams=3, team_warps=4, buffer_kib=192),
        _MANY_ROWS._replace(teams=3, team_warps=4, blocks=1, buffer_kib=192),
    ),
}
"""For batches with drafts, by the warps of a team. More queries take several thread blocks.

An SM has registers for 12 warps. A large batch shares them between two blocks where it can, so that
fewer blocks are left for a last wave.
"""

_WIDE_TEAM_WARPS = 2


def decode_configs(request: AttentionRequest, rows: int = 1) -> LaunchConfigs:
    """For sequences of so many rows."""
    is_wide, configs = request.head_dim > tiles.WIDE_HEAD_DIM, DECODE_CONFIGS
    if rows > 1:
        warps = divide_up(rows * request.heads // request.kv_heads, WARP_QUERIES)
        blocks = divide_up(warps, _WIDE_TEAM_WARPS if is_wide else max(VERIFY_CONFIGS))
        configs = VERIFY_CONFIGS[divide_up(warps, blocks)]
    if is_wide:
        # The buffers hold only three pages, and each team needs one. No registers are spare.
        wide = (c._replace(teams=3, buffer_kib=96, spends_registers=False) for c in configs)
        return LaunchConfigs(*wide)
    return configs


def plan_decode(
    request: AttentionRequest, device: Device, sequences: int, rows: int = 1
) -> tuple[LaunchConfig, int]:
    """The launch configuration for a batch, and the most splits that a context gets.

    The batch size is rounded up for the same reason as in `tiles.decode_splits`.
    """
    (small, medium, large), sequences = decode_configs(request, rows), power_of_two_up(sequences)
    contexts = small.tiles(request, rows) * sequences
    merges = request.heads * sequences * rows // large.rows_per_merge(rows)
    if 8 * contexts <= device.multiprocessors:
        config = small
    else:
        config = medium if merges <= 2 * device.multiprocessors else large
    blocks = min(config.blocks, config.resident_blocks(request)) * device.multiprocessors
    return config, power_of_two_down(max(1, blocks // contexts))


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
    return tiles.prefill_splits(request, device, batch, PREFILL_TILES[request.head_dim].rows)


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
