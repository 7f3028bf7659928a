"""Every tactic of the kernel that suits a shape on a device: some hundreds."""

import itertools
from collections.abc import Iterator

from core.cuda.sizes import WARP, divide_up, power_of_two_up
from core.cuda.weight_only.tactic import MAX_STAGE_CHUNKS, TILE_ROWS, Tactic
from core.device import Device

_MAX_TILES = 32
_SM_WARPS = 48  # the fewest that any target keeps resident

_RING_BYTES = 80 * 1024
"""The pipeline's size per SM. Less leaves memory idle; with more, x queues behind later weights."""


def tactics(outputs: int, rows: int, device: Device, chunk_bytes: int) -> Iterator[Tactic]:
    splits = (1, 2, 3, 4, 8) if _is_hopper(device) else (1,)
    for (product, tokens), split, resident in itertools.product(
        _products(rows, device), splits, (1, 2)
    ):
        bare = Tactic(product, tokens, split=split, resident=resident)
        row_blocks = bare.slots(device) / split / divide_up(rows, tokens)
        for row_warps, warp_tiles in _heights(product, divide_up(outputs, TILE_ROWS), row_blocks):
            depths = sorted({max(warps // row_warps, 1) for warps in (4, 8, 12, 16)})
            for depth_warps, warp_chunks in itertools.product(depths, (1, 2, 4)):
                sizes = (row_warps, warp_tiles, depth_warps, warp_chunks)
                tactic = Tactic(product, tokens, *sizes, split, resident)
                if _is_legal(tactic, chunk_bytes):
                    yield from _with_stages(tactic, device, chunk_bytes)


def _is_hopper(device: Device) -> bool:
    """Only Hopper has wgmma. Later GPUs have clusters too, but those have not been run there."""
    return device.arch == "sm_90"


def _products(rows: int, device: Device) -> Iterator[tuple[str, int]]:
    """Yield each instruction to try, with the tokens that a block takes."""
    whole = power_of_two_up(rows)

    def widths(most: int) -> list[int]:
        widest = min(whole, most)
        return [widest, widest // 2] if widest >= 32 else [widest]

    if whole <= 32 or not _is_hopper(device):
        yield from (("mma", tokens) for tokens in widths(64))
    if whole >= 8 and _is_hopper(device):
        yield from (("wgmma", tokens) for tokens in widths(128))


def _heights(product: str, tiles: int, row_blocks: float) -> list[tuple[int, int]]:
    """(row warps, tiles for each), given how many blocks along the outputs fill the device."""
    if product == "wgmma":  # A wgmma takes its warps in fours.
        pairs = itertools.product((4, 8, 12, 16, 20), range(1, 6))
        return [pair for pair in pairs if pair[0] * pair[1] <= _MAX_TILES]
    even = (divide_up(tiles, max(int(row_blocks * waves), 1)) for waves in itertools.count(1))
    height = next(height for height in even if height <= _MAX_TILES)
    pairs = itertools.product(range(1, 17), range(1, 8))
    return [pair for pair in pairs if pair[0] * pair[1] in (height, height + 1, 8, 16)]


def _is_legal(tactic: Tactic, chunk_bytes: int) -> bool:
    """Whether a tactic is within the kernel's limits, and has the registers that ptxas needs.

    The register counts are those that ptxas was seen to use.
    """
    words = chunk_bytes // (WARP * 16) * 4  # a lane's part of a chunk, without the scales
    packed = (words - 1) * tactic.warp_tiles * tactic.warp_chunks
    others = 46 if tactic.product == "wgmma" else 24 + 4 * tactic.warp_tiles
    others += tactic.sums // 2 if tactic.product == "mma" and tactic.tokens > 32 else 0
    return (
        tactic.stage_chunks <= MAX_STAGE_CHUNKS
        and tactic.resident * tactic.warps <= _SM_WARPS
        and tactic.sums + packed + others <= tactic.registers
    )


def _with_stages(tactic: Tactic, device: Device, chunk_bytes: int) -> Iterator[Tactic]:
    """Yield the tactic with as many stages as it wants and fit, unless not even three fit."""
    wanted = _RING_BYTES // (tactic.resident * tactic.stage_bytes(chunk_bytes))
    wanted = max(min(wanted, 6), 4 if tactic.tokens == 128 else 3)
    deepest_first = (tactic._replace(stages=stages) for stages in range(wanted, 2, -1))
    yield from itertools.islice((t for t in deepest_first if t.fits(device, chunk_bytes)), 1)
