"""Activations to NVFP4, with the very roundings of `Nvfp4Weight.round_inputs`."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor


@triton.jit
def _round(x: Tile, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tuple[Tile, Tile]:
    """The code and the value of the nearest small float, for an x from 0 to the largest one.

    Adding a power of two whose last bit is worth one step leaves the rounding to float32's own,
    which takes ties to even on every GPU alike.
    """
    binade = tl.maximum((x.to(tl.int32, bitcast=True) >> 23) - 127 - LEAST_EXPONENT, 0)
    power = (binade + 127 + LEAST_EXPONENT + 23 - MANTISSA) << 23
    total = x + power.to(tl.float32, bitcast=True)
    steps = total.to(tl.int32, bitcast=True) - power
    return (binade << MANTISSA) + steps, total - power.to(tl.float32, bitcast=True)


@triton.jit
def _divide(x: Tile, scale: Tile) -> Tile:
    return tl.where(scale > 0, tl.div_rn(x, scale), 0.0)


@triton.jit
def _encode(blocks: Tile, input_scale: Float) -> tuple[Tile, Tile]:
    """float32 [rows, blocks, 16] to E2M1 codes of that shape and E4M3 codes [rows, blocks]."""
    # Compared as integers, a NaN is the peak of its block, and so reaches the result.
    peaks = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    wanted = _divide(tl.div_rn(peaks, 6.0), input_scale)
    scale_codes, scales = _round(tl.minimum(wanted, 448.0), 3, -6)
    values = _divide(blocks, scales[:, :, None] * input_scale)
    codes, _ = _round(tl.minimum(tl.abs(values), 6.0), 1, 0)
    signs = values.to(tl.int32, bitcast=True) >> 28 & 8
    return codes | signs, tl.where(wanted == wanted, scale_codes, 0x7F)


@triton.jit
def _inverse_rms(x: Tile, live: Tile, eps: Float, K: tl.constexpr, STEP: tl.constexpr) -> Tile:
    squares = tl.zeros((x.shape[0], STEP), tl.float32)
    for first in range(0, K, STEP):
        k = first + tl.arange(0, STEP)[None, :]
        values = tl.load(x + k, live & (k < K), 0).to(tl.float32)
        squares += values * values
    return tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None]


@triton.jit
def _scale_offsets(row: Tile, block: Tile, BLOCKS: tl.constexpr, TILE: tl.constexpr) -> Tile:
    """Where `layout.swizzle` puts a scale."""
    place = row % 32 * (TILE // 32) + row % TILE // 32
    return row // TILE * TILE * BLOCKS + (block // 4 * TILE + place) * 4 + block % 4


@triton.jit(do_not_specialize=["rows", "tiles"])
def quantize_kernel(
    codes: Ptr, scales: Ptr, arrivals: Ptr, tiles: Int,
    x: Ptr, x_stride: Int, rows: Int, input_scale: Ptr, gain: Ptr, eps: Float, offset: Float,
    K: tl.constexpr, PADDED_K: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """On a grid of (padded rows / ROWS, shares of K). All padding is written, as zeros.

    It also clears the `arrivals` that a split GEMM counts, which would otherwise take a launch.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x, live = x + row * x_stride, row < rows
    global_scale = tl.load(input_scale)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()

    if arrivals is not None:
        for first in range(tl.program_id(0) * STEP, tiles, tl.num_programs(0) * STEP):
            tile = first + tl.arange(0, STEP)
            tl.store(arrivals + tile, 0, (tile < tiles) & (tl.program_id(1) == 0))
    if gain is not None:
        inverse_rms = _inverse_rms(x, live, eps, K, 4 * STEP)

    for step in range(tl.program_id(1), PADDED_K // STEP, tl.num_programs(1)):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        inside = live & (k < K)
        values = tl.load(x + k, inside, 0).to(tl.float32)
        if gain is not None:
            gains = tl.load(gain + k, k < K, 0).to(tl.float32) + offset
            values = tl.where(inside, values * inverse_rms * gains, 0.0)
        nibbles, block_scales = _encode(values.reshape(ROWS, STEP // 16, 16), global_scale)
        even, odd = nibbles.reshape(ROWS, STEP // 2, 2).split()
        pair = step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :]
        block = step * (STEP // 16) + tl.arange(0, STEP // 16)[None, :]
        tl.store(codes + row * (PADDED_K // 2) + pair, (even | odd << 4).to(tl.uint8))
        places = _scale_offsets(row, block, PADDED_K // 16, TOKENS)
        tl.store(scales + places, block_scales.to(tl.uint8))
