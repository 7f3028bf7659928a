"""The product of two NVFP4 operands, as `layout` describes them, and what follows it.

The weight is the left operand: sm_100's instruction wants 128 rows there, and takes few columns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_nvfp4.native.quantize_kernel import Float, Int, Ptr, Tile


@triton.jit
def _load(
    codes: Ptr, scales: Ptr, tile: Int, step: Int, inside: Tile,
    ROWS: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """One step of an operand's tile: codes [ROWS, DEPTH / 2] and scales [ROWS, DEPTH / 16]."""
    first = tile.to(tl.int64) * ROWS
    pair = tl.arange(0, ROWS)[:, None] * (K // 2) + tl.arange(0, DEPTH // 2)[None, :]
    pairs = tl.load(codes + first * (K // 2) + step * (DEPTH // 2) + pair, inside, 0)
    run = tl.arange(0, ROWS * DEPTH // 16)[None, :]
    stored = tl.load(scales + first * (K // 16) + step * run.shape[1] + run, inside, 0.0)
    stored = stored.reshape(1, DEPTH // 64, 32, ROWS // 32, 4)
    return pairs, stored.trans(0, 3, 2, 1, 4).reshape(ROWS, DEPTH // 16)


@triton.jit
def _decode(pairs: Tile, scales: Tile) -> Tile:
    """What the instruction multiplies, as float16 [rows, DEPTH], which holds it exactly."""
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True) * 2.0**14
    bits = scales.to(tl.uint8, bitcast=True).to(tl.uint16) & 0x7F  # its scales have no sign
    factors = tl.where(bits == 0x7F, 0x7E00, bits << 7).to(tl.float16, bitcast=True) * 2.0**8
    blocks = values.reshape(scales.shape[0], scales.shape[1], 16) * factors[:, :, None]
    return blocks.reshape(values.shape)


@triton.jit
def _finish(
    out: Ptr, sums: Tile, rows: Int, scales: Ptr, bias: Ptr, alpha: Float,
    residual: Ptr, residual_stride: Int, WIDTH: tl.constexpr, SWIGLU: tl.constexpr,
) -> None:  # fmt: skip
    """From sums [weight rows, tokens], in float32 up to the store."""
    n = tl.program_id(1) * sums.shape[0] + tl.arange(0, sums.shape[0])[None, :]
    y = sums.T * tl.load(scales + n)
    if bias is not None:
        y += tl.load(bias + n).to(tl.float32)
    if SWIGLU:
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        result = gate * tl.sigmoid(gate) * up
    else:
        result = y * alpha
    row = tl.program_id(0).to(tl.int64) * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    column = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    live = (row < rows) & (column < WIDTH)
    if residual is not None:
        result += tl.load(residual + row * residual_stride + column, live, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, result, live)


@triton.jit(do_not_specialize=["rows"])
def gemm_kernel(
    out: Ptr, x_codes: Ptr, x_scales: Ptr, rows: Int, w_codes: Ptr, w_scales: Ptr, scales: Ptr,
    bias: Ptr, alpha: Float, residual: Ptr, residual_stride: Int, partial: Ptr, arrivals: Ptr,
    WIDTH: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr,
    OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
    EMULATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """On a grid of (token tiles, weight tiles, PARTS of the padded K).

    The last of a tile's parts to arrive adds them all up, in an order that never changes.
    """
    STEPS: tl.constexpr = (K // DEPTH + PARTS - 1) // PARTS
    EVEN: tl.constexpr = STEPS * PARTS * DEPTH == K
    if PDL:
        gdc_wait()
        gdc_launch_dependents()

    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for i in range(STEPS):
        step = tl.program_id(2) * STEPS + i
        inside = EVEN | (step < K // DEPTH)
        w, w_blocks = _load(w_codes, w_scales, tl.program_id(1), step, inside, OUTPUTS, K, DEPTH)
        x, x_blocks = _load(x_codes, x_scales, tl.program_id(0), step, inside, TOKENS, K, DEPTH)
        if EMULATED:
            sums = tl.dot(_decode(w, w_blocks), _decode(x, x_blocks).T, sums)
        else:
            sums = tl.dot_scaled(w, w_blocks, "e2m1", x.T, x_blocks, "e2m1", sums)

    if PARTS == 1:
        _finish(out, sums, rows, scales, bias, alpha, residual, residual_stride, WIDTH, SWIGLU)
    else:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        cell = tl.arange(0, OUTPUTS)[:, None] + tl.arange(0, TOKENS)[None, :] * OUTPUTS
        cells = partial + tile * PARTS * OUTPUTS * TOKENS + cell
        tl.store(cells + tl.program_id(2) * OUTPUTS * TOKENS, sums)
        tl.debug_barrier()  # one thread announces the stores of all
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == PARTS - 1:
            whole = tl.zeros_like(sums)
            for part in tl.static_range(PARTS):
                whole += tl.load(cells + part * OUTPUTS * TOKENS, cache_modifier=".cg")
            _finish(out, whole, rows, scales, bias, alpha, residual, residual_stride, WIDTH, SWIGLU)
