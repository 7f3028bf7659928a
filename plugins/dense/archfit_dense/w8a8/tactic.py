"""A tactic of the W8A8 GEMM, and the resources that follow from it."""

from typing import NamedTuple

from archfit_dense.w8a8.layout import LINE_BYTES, PANEL_ROWS, STRIP_ROWS, grid
from core import Device
from core.cuda.sizes import RESERVED_BYTES, WARP, divide_up
from core.ops import GemmRequest

_BOOKKEEPING_BYTES = 768  # the barriers, and a lone token's spare line and sums
_PREFETCHED_BYTES = 32 * 2**20  # of the 50 MB in Hopper's L2


class Tactic(NamedTuple):
    """The macros of gemm.cu, which block.cuh explains."""

    product: str
    """"mma" or "wgmma"; or "triton" for tiled_kernel.py, which has only tokens and stages."""

    tokens: int
    stages: int
    strips: int = PANEL_ROWS // STRIP_ROWS
    teams: int = 1
    split: int = 1
    paired: bool = False
    resident: int = 1
    """How many blocks an SM has room for: of this kernel, or of this one and the next."""

    lone: bool = False
    """Whether it is for one row, which the blocks then round themselves if it fits."""

    @property
    def consumers(self) -> int:
        return self.strips * self.teams * WARP

    @property
    def producers(self) -> int:
        """Hopper needs one warp, unless the consumers need the registers of a group of four."""
        return WARP if self.product == "wgmma" and self.tokens <= 64 else 4 * WARP

    @property
    def threads(self) -> int:
        return self.consumers + self.producers

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.split

    @property
    def cluster_tokens(self) -> int:
        return self.tokens * (1 + self.paired)

    def tiles(self, request: GemmRequest, rows: int) -> int:
        """Count the tiles of the result, of which a cluster takes one at a time."""
        strips = grid(request)[0] * PANEL_ROWS // STRIP_ROWS
        return divide_up(strips, self.strips) * divide_up(rows, self.cluster_tokens)

    def blocks(self, request: GemmRequest, rows: int, device: Device) -> int:
        """Tiles that are not divided go to a persistent grid."""
        tiles = self.tiles(request, rows)
        if self.split * self.teams == 1:
            tiles = min(tiles, device.multiprocessors * self.resident // self.cluster)
        return tiles * self.cluster

    def shared_bytes(self, lone_steps: int = 0) -> int:
        rows = self.strips * STRIP_ROWS
        ring = self.stages * (rows + self.tokens * (not lone_steps)) * (LINE_BYTES + 4)
        sums = self.teams * self.tokens * (rows + 4) * 4 * (self.split * self.teams > 1)
        return max(ring, sums) + lone_steps * LINE_BYTES + _BOOKKEEPING_BYTES

    def fits(self, device: Device, lone_steps: int = 0) -> bool:
        room = (device.shared_memory + RESERVED_BYTES) // self.resident - RESERVED_BYTES
        return self.shared_bytes(lone_steps) <= room

    def prefetches(self, request: GemmRequest) -> bool:
        """Whether to ask for the whole matrix before the previous kernel has ended.

        That pays after attention or a recurrence, which on one row leave the memory idle. The
        projection that follows them adds the residual. So does an MLP's last one, but after a GEMM
        a prefetch was seen to make no difference.
        """
        fits = request.out_features * request.in_features <= _PREFETCHED_BYTES
        return self.lone and self.product == "wgmma" and request.residual and fits

    def can_round(self, request: GemmRequest, device: Device) -> bool:
        """Whether a lone token and its gains fit the consumers' registers and shared memory."""
        # Each quarter of an SM has 512 registers per lane for its warps.
        registers = min(512 // divide_up(self.resident * self.threads, 4 * WARP), 255) // 8 * 8
        own = divide_up(request.in_features, 8 * self.consumers)
        needed = own * (12 if request.norm else 4) + 32
        return needed <= registers and self.fits(device, grid(request)[1])
