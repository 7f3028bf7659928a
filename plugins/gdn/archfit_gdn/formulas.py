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
"""Arguments that are read a value at a time, so that their alignment is worth no second kernel."""

_L2_EPS = tl.constexpr(ops.L2_EPS)


@triton.jit
def silu(x: Tile) -> Tile:
    return x * tl.sigmoid(x)


@triton.jit
def unit(x: Tile) -> Tile:
    """L2-normalized along the last axis."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def log_decay(a: Tile, head: Int, a_log: Ptr, dt_bias: Ptr) -> Tile:
    x = a.to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    # Softplus. Far below 0, 1 + e would round e away, and slow heads would never forget.
    e = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0) + tl.where(e < 1e-3, e - e * e / 2, tl.log(1 + e))
    return -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus


@triton.jit
def gated_norm(read: Tile, mean_square: Tile, z: Tile, gain: Tile, eps: Float) -> Tile:
    return read * tl.rsqrt(mean_square + eps) * gain.to(tl.float32) * silu(z.to(tl.float32))
