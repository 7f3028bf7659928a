"""The few tactics worth timing, by an estimate of their time.

Its constants are nanoseconds, fitted to 2,400 timings of NVFP4 on an H200. Only the order of the
estimates matters, and on other cards the tuner corrects that.
"""

import functools

from core.cuda.sizes import divide_up
from core.cuda.weight_only.space import tactics
from core.cuda.weight_only.tactic import (
    CHUNK_INPUTS,
    CUBLAS,
    MANY_ROWS,
    TILE_ROWS,
    Tactic,
    may_expand,
)
from core.device import Device

_TIMED, _TIMED_FOR_MANY_ROWS = 12, 6

_CHUNK = {"mma": (23, 10.6), "wgmma": (32, 5)}
"""What a chunk costs its warp's quarter of the SM: to decode, and for every eight tokens."""


@functools.lru_cache(maxsize=4096)
def candidates(
    outputs: int, inputs: int, rows: int, device: Device, chunk_bytes: int, slab_chunks: int
) -> tuple[Tactic, ...]:
    def estimate(tactic: Tactic) -> float:
        return _estimate(tactic, outputs, inputs, rows, device, chunk_bytes)

    suited = tactics(outputs, rows, device, chunk_bytes)
    ranked = sorted((t for t in suited if t.stage_chunks % slab_chunks == 0), key=estimate)
    best = ranked[: _TIMED if rows < MANY_ROWS else _TIMED_FOR_MANY_ROWS]
    if may_expand(outputs, inputs, rows):
        best = sorted([*best, CUBLAS], key=estimate)
    return tuple(best)


def _estimate(
    tactic: Tactic, outputs: int, inputs: int, rows: int, device: Device, chunk_bytes: int
) -> float:
    own_weights = outputs * inputs / device.multiprocessors
    if tactic == CUBLAS:  # This includes a pass over the result, which most layers' epilogue takes.
        return 5000 + own_weights * (0.085 + rows * (0.00033 + 0.15 / inputs))

    # Every SM is taken to hold all the blocks that it can, as after a dependent launch it may.
    resident, chunks = tactic.resident, tactic.warp_tiles * tactic.warp_chunks
    decode, multiply = _CHUNK[tactic.product]
    warp = 37 + chunks * (decode + multiply * divide_up(tactic.tokens, 8))
    stage = divide_up(resident * tactic.consumer_warps, 4) * warp + 26 * chunks
    stage += resident * (4.3 * tactic.tiles + 0.3 * tactic.stage_chunks * tactic.tokens)
    waves = divide_up(tactic.blocks(outputs, rows), tactic.slots(device))
    computing = waves * divide_up(tactic.steps(inputs), tactic.split) * stage
    reading = 0.032 * own_weights * chunk_bytes / (TILE_ROWS * CHUNK_INPUTS)

    sums = resident * tactic.depth_warps * tactic.tokens * tactic.tiles * TILE_ROWS
    ends = 1470 + 560 * (tactic.split > 1) + 0.16 * sums
    first_stage = 0.0034 * resident * tactic.stages * tactic.stage_bytes(chunk_bytes)
    overlapped: float = (computing**4 + reading**4) ** 0.25
    return first_stage + overlapped + waves * ends
