"""The gated norm. It spans a group's heads, so it follows decode and prefill as its own launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from archfit_mamba2.formulas import Float, Int, Ptr, silu


@triton.jit
def norm_kernel(
    out: Ptr, y: Ptr, z: Ptr, z_stride: Int, positions: Ptr, gain: Ptr, eps: Float,
    G: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Normalize y * silu(z) into `out`, which may be `y`. Grid: (row, block of groups)."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    column, live = group * WIDTH + i, (group < G) & (i < WIDTH)
    real = tl.load(positions + row) >= 0
    gains = tl.load(gain + column, live)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    gated = tl.load(y + row * G * WIDTH + column, live & real, 0).to(tl.float32)
    gated *= silu(tl.load(z + row * z_stride + column, live & real, 0).to(tl.float32))
    scale = tl.rsqrt(tl.sum(gated * gated, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row * G * WIDTH + column, tl.where(real, gated * scale * gains, 0), live)
