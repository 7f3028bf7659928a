"""Conversions to and from FP8 (e4m3), for use inside a kernel."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from archfit_dense.layer_kernels import Float, Tile


@triton.jit
def decode(weights: Tile, DTYPE: tl.constexpr) -> Tile:
    """Convert exactly. Below sm_89 Triton has no e4m3 type, so there the bits arrive as int8."""
    if weights.dtype == tl.int8:
        # Shifted into a float16, the bits read as the value times 2^-8, subnormals included. Sign
        # extension has left a copy of the sign in the exponent's top bit, which is cleared.
        bits = (weights.to(tl.int16) << 7) & ~0x4000
        weights = bits.to(tl.float16, bitcast=True) * 256
    if weights.dtype != DTYPE and DTYPE.is_bf16():
        # The direct conversion is too slow to keep up with memory.
        weights = weights.to(tl.float32)
    return weights.to(DTYPE)


@triton.jit
def encode(x: Tile, scale: Float) -> Tile:
    """Round x / scale to the nearest e4m3 value. A scale of 0 gives 0.

    A product with the reciprocal, corrected by its remainder, rounds as a division does and has
    no slow path to branch to.
    """
    reciprocal = tl.div_rn(1.0, tl.where(scale > 0, scale, float("inf")))
    x = tl.clamp(x.to(tl.float32), -448 * scale, 448 * scale, tl.PropagateNan.ALL)
    rough = x * reciprocal
    quotient = tl.fma(tl.fma(rough, -scale, x), reciprocal, rough)
    if not cuda_capability_geq(9, 0):
        # On Ada, Triton converts through float16. Rounding to odd first keeps that double rounding
        # from turning a near tie into a tie.
        bits = quotient.to(tl.int32, bitcast=True)
        quotient = ((bits | (bits & 0x1FFF) + 0x1FFF) & ~0x1FFF).to(tl.float32, bitcast=True)
    return quotient.to(tl.float8e4nv)
