"""The tensors that a model needs, in terms of the ones that a checkpoint stores."""

import math
from collections.abc import Callable

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Stored:
    name: str
    """Without the prefix that a writer puts before the language model."""

    shape: tuple[int, ...]


@attrs.frozen(eq=False)
class Parameter:
    """A tensor that is made by laying stored ones end to end, which is all that fusing takes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Callable[[Callable[[str], bool]], list[Stored]]
    """Given a test of whether a name is stored, since writers split some tensors differently."""

    @classmethod
    def stored_as(cls, dtype: torch.dtype, *parts: Stored) -> "Parameter":
        """The parts joined along their first axis."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        return cls(shape, dtype, lambda is_stored: list(parts))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Read = Callable[[Parameter], Tensor]
"""A source of weights: gives a parameter's values on the device."""
