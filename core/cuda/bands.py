"""Launching a GEMM on a few thousand rows at a time."""

from collections.abc import Callable

from torch import Tensor

BAND_ROWS = 2048
"""The most rows of one launch.

The blocks that run together take the same weights for different rows. With more rows than this
they would share no part of x, and read all of it from memory again for every tile of weights.
"""

Launch = Callable[[Tensor, Tensor, Tensor | None], None]
"""Computes some rows, given their part of the result, of x and of the residual."""


def in_bands(launch: Launch, out: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
    """Fill `out`, and return it."""
    if 0 < len(x) <= BAND_ROWS:  # Slicing would take longer than a decode's kernel.
        launch(out, x, residual)
        return out
    for first in range(0, len(x), BAND_ROWS):
        band = slice(first, first + BAND_ROWS)
        launch(out[band], x[band], None if residual is None else residual[band])
    return out
