"""A tactic of the GEMM kernel, and the resources that follow from it."""

from typing import NamedTuple

from core.cuda.sizes import RESERVED_BYTES, WARP, divide_up
from core.device import Device

TILE_ROWS, CHUNK_INPUTS = 16, 64
MAX_STAGE_CHUNKS = 32
MANY_ROWS = 256

_PRODUCER_WARPS, _PRODUCER_REGISTERS = 4, 72
_NORMED_TOKENS = 2
_LARGEST_EXPANDED_BYTES = 2**29
_LINE_BYTES = 2 * CHUNK_INPUTS  # a token's part of a chunk
_BOOKKEEPING_BYTES = 512  # the barriers, and the norm's sums


class Tactic(NamedTuple):
    """The macros of the GEMM kernel, which include/weight_only/block.cuh explains."""

    product: str
    """"mma" or "wgmma"; or "cublas" on a 16-bit copy of the weight, which needs no numbers."""

    tokens: int = 0
    row_warps: int = 0
    warp_tiles: int = 0
    depth_warps: int = 0
    warp_chunks: int = 0
    split: int = 0
    resident: int = 0
    stages: int = 0

    @property
    def tiles(self) -> int:
        return self.row_warps * self.warp_tiles

    @property
    def stage_chunks(self) -> int:
        return self.depth_warps * self.warp_chunks

    @property
    def consumer_warps(self) -> int:
        return self.row_warps * self.depth_warps

    @property
    def warps(self) -> int:
        return self.consumer_warps + _PRODUCER_WARPS

    @property
    def sums(self) -> int:
        """The registers that the accumulators take in a consumer thread."""
        return self.warp_tiles * max(self.tokens, 8) // 2

    @property
    def registers(self) -> int:
        """A consumer thread's registers, as gemm.cuh divides the 512 per lane of a quarter SM."""
        even = 512 // divide_up(self.resident * self.warps, 4) // 8 * 8
        if self.product != "wgmma" or self.resident > 1 or even > 168 or self.sums < 128:
            return even
        spared = (even - _PRODUCER_REGISTERS) * _PRODUCER_WARPS // self.consumer_warps
        return even + spared // 8 * 8

    def blocks(self, outputs: int, rows: int) -> int:
        clusters = divide_up(outputs, self.tiles * TILE_ROWS) * divide_up(rows, self.tokens)
        return clusters * self.split

    def slots(self, device: Device) -> int:
        """Count the blocks that run at once.

        A cluster must fit in one GPC, and GPCs vary in size.
        """
        usable = device.multiprocessors * self.resident * (8 if self.split <= 2 else 7) // 8
        return max(usable // self.split, 1) * self.split

    def stage_bytes(self, chunk_bytes: int) -> int:
        return self.stage_chunks * (self.tiles * chunk_bytes + self.tokens * _LINE_BYTES)

    def steps(self, inputs: int) -> int:
        """Count the pipeline stages that it takes to get through a row."""
        return divide_up(inputs, self.stage_chunks * CHUNK_INPUTS)

    def shared_bytes(self, device: Device, chunk_bytes: int, normed_inputs: int = 0) -> int:
        """Return the shared memory to claim: enough that an SM takes at most `resident` blocks.

        A dependent launch puts blocks wherever there is room first. If some SMs could take twice
        their share they would, and the kernel would take twice as long.
        """
        x_stages = self.steps(normed_inputs) or self.stages
        chunk = self.stages * self.tiles * chunk_bytes + x_stages * self.tokens * _LINE_BYTES
        sums = self.depth_warps * self.tokens * (self.tiles * TILE_ROWS + 4) * 4
        needed = max(self.stage_chunks * chunk, sums) + _BOOKKEEPING_BYTES
        return max(needed, _room(device, self.resident + 1) + 128)

    def fits(self, device: Device, chunk_bytes: int, normed_inputs: int = 0) -> bool:
        return self.shared_bytes(device, chunk_bytes, normed_inputs) <= _room(device, self.resident)

    def can_norm(self, device: Device, chunk_bytes: int, inputs: int) -> bool:
        """Whether x and its gains fit the consumers' registers, and x fits beside the ring."""
        pieces = divide_up(inputs, 8 * WARP * self.consumer_warps)
        return (
            self.tokens <= _NORMED_TOKENS
            and pieces * (8 + 4 * self.tokens) + 20 <= self.registers
            and self.fits(device, chunk_bytes, inputs)
        )


CUBLAS = Tactic("cublas")


def may_expand(outputs: int, inputs: int, rows: int) -> bool:
    """Whether CUBLAS is a candidate."""
    return rows >= MANY_ROWS and 2 * outputs * inputs <= _LARGEST_EXPANDED_BYTES


def _room(device: Device, blocks: int) -> int:
    """The shared memory that each of so many blocks on an SM can have."""
    return (device.shared_memory + RESERVED_BYTES) // blocks - RESERVED_BYTES
