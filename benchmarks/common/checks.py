"""A result must be right before its speed is measured."""

from torch import Tensor

from core import ArchfitError


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference, over that of the expected values."""
    return float((found - expected).norm() / expected.norm())


def require_close(name: str, found: Tensor, expected: Tensor, tolerance: float) -> float:
    """Returns the relative error, which must be below the tolerance."""
    error = relative_error(found.reshape(expected.shape), expected)
    if not error < tolerance:  # A NaN fails this too.
        raise ArchfitError(f"{name} is wrong: its relative error is {error:.3g}")
    return error
