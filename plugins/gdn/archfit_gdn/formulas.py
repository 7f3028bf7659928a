"""The layer's pointwise formulas in float32, shared by decode and prefill."""

from typing import TypeAlias

import triton
import triton.language as tl

from core import ops

Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

GATES = ["b", "b_stride", "a", "a_stride"]
"""Arguments that Triton must not specialize on.

They are read one value at a time, so their alignment does not justify a second kernel.
"""

_L2_EPS = tl.constexpr(ops.L2_EPS)


@triton.jit
def silu(x: Tile) -> Tile:
    return x * tl.sigmoid(x)


@triton.jit
def l2_norm(x: Tile) -> Tile:
    """Normalize along the last axis."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(a: Tile, head: Int, a_log: Ptr, dt_bias: Ptr) -> Tile:
    x = a.to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    # Softplus. Far below 0, 1 + e would round to 1 and slowly decaying heads would not decay at
    # all, so a series is used there.
    e = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0) + tl.where(e < 1e-3, e - e * e / 2, tl.log(1 + e))
    return -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus


@triton.jit
def gated_norm(x: Tile, mean_square: Tile, z: Tile, gain: Tile, eps: Float) -> Tile:
    return x * tl.rsqrt(mean_square + eps) * gain.to(tl.float32) * silu(z.to(tl.float32))
