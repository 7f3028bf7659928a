"""A tactic of the GEMM kernel, and the resources that follow from it."""

from typing import NamedTuple

from core.device import Device

TILE_ROWS, CHUNK_INPUTS = 16, 64
MOST_STAGE_CHUNKS = 32
NORMED_TOKENS = 2
"""Up to here the kernel norms its input itself."""

_PRODUCER_WARPS = 4
_MOST_STAGES = 16
_BOOKKEEPING_BYTES = 384  # the barriers, and the norm's sums
_RESERVED_BYTES = 1024  # CUDA's own, for each block


class Tactic(NamedTuple):
    """include/weight_only/block.cuh has the kernel's view of it."""

    product: str
    """"mma" or "wgmma"; or "cublas" on a 16-bit copy of the weight, for which the rest is unused."""

    tokens: int = 0
    row_warps: int = 0
    warp_tiles: int = 0
    depth_warps: int = 0
    warp_chunks: int = 0
    split: int = 0
    resident: int = 0
    """Blocks that fit on an SM. With two, the next kernel's can load weights beside ours."""

    @property
    def tiles(self) -> int:
        return self.row_warps * self.warp_tiles

    @property
    def stage_chunks(self) -> int:
        return self.depth_warps * self.warp_chunks

    @property
    def warps(self) -> int:
        return self.row_warps * self.depth_warps + _PRODUCER_WARPS

    def stage_bytes(self, chunk_bytes: int) -> int:
        return self.stage_chunks * (self.tiles * chunk_bytes + self.tokens * CHUNK_INPUTS * 2)

    def stages(self, device: Device, chunk_bytes: int) -> int:
        """As many as fit, or 0 if the sums do not."""
        room = (device.shared_memory + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES
        room -= _BOOKKEEPING_BYTES
        fitting = min(room // self.stage_bytes(chunk_bytes), _MOST_STAGES)
        return fitting if self._sum_bytes() <= room else 0

    def shared_bytes(self, device: Device, chunk_bytes: int) -> int:
        ring = self.stages(device, chunk_bytes) * self.stage_bytes(chunk_bytes)
        return max(ring, self._sum_bytes()) + _BOOKKEEPING_BYTES

    def blocks(self, outputs: int, rows: int) -> int:
        clusters = divide_up(outputs, self.tiles * TILE_ROWS) * divide_up(rows, self.tokens)
        return clusters * self.split

    def _sum_bytes(self) -> int:
        return self.depth_warps * self.tokens * (self.tiles * TILE_ROWS + 4) * 4


CUBLAS = Tactic("cublas")


def divide_up(total: int, size: int) -> int:
    return -(-total // size)
