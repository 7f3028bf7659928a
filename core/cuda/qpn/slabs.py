"""The GEMM for many rows: the matrix is written out in float16 for cuBLAS, a slab at a time."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from core.cuda.kernel import Kernel
from core.cuda.qpn.layout import STEP, TILE, Layout
from core.cuda.qpn.sizes import STEP_THREADS, slab_tiles
from core.cuda.sizes import divide_up
from core.device import Device

_SOURCE = Path(__file__).with_name("expand.cu")
_BLOCK_STEPS = 4
_PEAK_EXPONENT = 15  # the last power of two that float16 has
_LEAST_EXPONENT = -100  # so that the lift stays within float32

# torch allows the first by default, and some programs turn the second on for speed.
_FLOAT16_SUMS = ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation")


class Slabs:
    """Scales can make weights too small or too large for float16.

    So a slab has them times the power of two that lifts the matrix's largest to the top of
    float16's range, and cuBLAS divides its float32 sums by that.
    """

    def __init__(self, layout: Layout, tensors: dict[str, Tensor], device: Device) -> None:
        self._layout, self._matrix = layout, layout.arguments(tensors)
        self._expand = Kernel(_SOURCE, "expand", device, defines=layout.decoder.defines)
        self._lift = 1.0
        if layout.decoder.leaves_out_scales:
            peaks = tensors["codes"].new_zeros((layout.tiles, STEP_THREADS), dtype=torch.float32)
            find_peaks = Kernel(_SOURCE, "find_peaks", device, defines=layout.decoder.defines)
            find_peaks.launch(layout.tiles, STEP_THREADS, peaks, *self._matrix)
            _, exponent = math.frexp(peaks.max().item())
            self._lift = 2.0 ** (_PEAK_EXPONENT - max(exponent, _LEAST_EXPONENT))

    def __call__(self, out: Tensor, x: Tensor) -> None:
        tiles, steps, most = self._layout.tiles, self._layout.steps, slab_tiles(self._layout)
        slab = x.new_empty((most * TILE, steps * STEP))
        for first in range(0, tiles, most):
            self._expand.launch(
                (divide_up(steps, _BLOCK_STEPS), min(most, tiles - first)),
                _BLOCK_STEPS * STEP_THREADS,
                slab, first, self._lift, *self._matrix,
            )  # fmt: skip
            columns = out[:, first * TILE : (first + most) * TILE]
            with _sums_in_float32():  # Autocast does not touch an in-place product.
                columns.addmm_(x.detach(), slab[: columns.shape[1]].T, beta=0, alpha=1 / self._lift)


@contextlib.contextmanager
def _sums_in_float32() -> Iterator[None]:
    """Stop cuBLAS from keeping sums in float16, where those of lifted weights would overflow."""
    settings = torch.backends.cuda.matmul
    with contextlib.ExitStack() as undo:
        for name in _FLOAT16_SUMS:
            if getattr(settings, name):
                undo.callback(setattr, settings, name, True)
                setattr(settings, name, False)
        yield
