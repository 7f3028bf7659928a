"""Some rows of a head's state in registers, as decoding and verifying hold them.

The tile is [line, row, 32], with a row cut into cache lines. A thread then holds much of a few
rows, and not a little of many, each of which costs it a convolution and a sum over lanes.
"""

import triton
import triton.language as tl

from archfit_mamba2.formulas import Float, Int, Ptr, Tile


@triton.jit
def state_tile(
    states: Ptr, index: Int, block: Int,
    N: tl.constexpr, P: tl.constexpr, BLOCK_N: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[Tile, Tile, Tile, Tile]:  # fmt: skip
    """Return pointers to a block of state `index`, their mask, its columns and its rows.

    The pointers have two axes, because Triton's versions spread three over the lanes differently.
    """
    LINES: tl.constexpr = BLOCK_N // 32
    k, lane = tl.arange(0, LINES * ROWS)[:, None], tl.arange(0, 32)[None, :]
    row, column = block * ROWS + k % ROWS, k // ROWS * 32 + lane
    cells = states + index * P * N + (row * N + column)
    n, p = tl.arange(0, LINES)[:, None] * 32 + lane, block * ROWS + tl.arange(0, ROWS)
    return cells, (row < P) & (column < N), n, p


@triton.jit
def advance(state: Tile, decay: Float, value: Tile, key: Tile) -> Tile:
    return state * decay + value[None, :, None] * key[:, None, :]


@triton.jit
def read_out(state: Tile, query: Tile) -> Tile:
    return tl.sum(tl.sum(state * query[:, None, :], 0), 1)
