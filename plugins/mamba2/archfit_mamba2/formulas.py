"""What the kernels share: the layout of the weights, and the pointwise formulas in float32.

As in the paper, a layer has H heads of size P, a state size N, and G groups of heads that share B
and C. `conv` is [TAPS + 1, channels], with the bias after the taps. `scalars` is float32 [3, H]:
dt's bias, the base-2 logarithm of the decay at dt = 1, and D. A slot's ring has RING places.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

RAW_DT = ["raw_dt", "dt_stride"]
"""Arguments that Triton must not specialize on: they are too few bytes for alignment to matter."""


@triton.jit
def silu(x: Tile) -> Tile:
    return x * tl.sigmoid(x)


@triton.jit
def time_step(raw: Tile, scalars: Ptr, head: Tile) -> Tile:
    """Return dt, the softplus of the biased projection."""
    x = raw.to(tl.float32) + tl.load(scalars + head)
    e = tl.exp(-tl.abs(x))
    # Small steps are the usual ones, and 1 + e would round their digits away, so they use a series.
    return tl.maximum(x, 0) + tl.where(e < 0.02, e * (1 - e * (1 / 2 - e * (1 / 3))), tl.log(1 + e))


@triton.jit
def log2_decay(dt: Tile, scalars: Ptr, head: Tile, H: tl.constexpr) -> Tile:
    return dt * tl.load(scalars + H + head)


@triton.jit
def load_skip(scalars: Ptr, head: Int, H: tl.constexpr) -> Float:
    return tl.load(scalars + 2 * H + head)
