"""The tensors that a model needs, in terms of the ones that a checkpoint stores."""

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from core.ops.matrix import Field
from core.ops.weights import Weight


class Slice(NamedTuple):
    """Some of a layer's inputs or outputs."""

    start: int
    size: int
    whole: int


Extent = int | Slice
"""A number stands for all of them."""


def size_of(extent: Extent) -> int:
    return extent.size if isinstance(extent, Slice) else extent


def whole_of(extent: Extent) -> int:
    return extent.whole if isinstance(extent, Slice) else extent


class Window(NamedTuple):
    """A part of a stored tensor: runs of `run` values, `pitch` apart, from the `first` on."""

    whole: tuple[int, ...]
    first: int
    run: int
    pitch: int


@attrs.frozen
class Stored:
    name: str
    """Without the prefix that a writer puts before the language model."""

    shape: tuple[int, ...]
    """Of what is read."""

    dtype: torch.dtype | None = None
    """None is any plain float."""

    convert: Callable[[Tensor], Tensor] | None = None
    """From the writer's layout to ours, if they differ, for a stack of such tensors.

    Parts are stacked if they have the same function, so it should not be a fresh closure.
    """

    row_bytes: int | None = None
    """If it holds bytes of ours in wider words: how many each row has before its padding."""

    window: Window | None = None
    """If that is not all of it."""

    @classmethod
    def rows(cls, name: str, rows: Extent, *rest: int) -> "Stored":
        """Of a plain tensor."""
        return cls(name, (size_of(rows), *rest)).within((whole_of(rows), *rest), rows)

    def within(self, whole: tuple[int, ...], place: Extent, sections: int = 1) -> "Stored":
        """As a part of a larger tensor, along the one axis on which their shapes differ.

        That axis may count words or groups, and may have `sections` that each give their part.
        """
        if not isinstance(place, Slice) or whole == self.shape:
            return self
        (axis,) = (axis for axis, size in enumerate(whole) if size != self.shape[axis])
        run, pitch = (math.prod(shape[axis:]) // sections for shape in (self.shape, whole))
        return attrs.evolve(self, window=Window(whole, place.start * run // place.size, run, pitch))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.window.whole if self.window else self.shape

    @property
    def count(self) -> int:
        """Of the values that are moved."""
        return self.shape[0] * self.row_bytes if self.row_bytes else math.prod(self.shape)


Parts = Callable[[Callable[[str], bool]], list[Stored]]
"""Given a test of whether a name is stored, since writers split some tensors differently."""


@attrs.frozen(eq=False)
class Parameter:
    """A tensor that is made by laying stored ones end to end, which is all that fusing takes."""

    field: Field
    parts: Parts
    quantized: bool = False
    """Whether a quantizer wrote it. Some leave a NaN or an infinity where they divided by 0."""

    @classmethod
    def stored_as(cls, dtype: torch.dtype, *parts: Stored) -> "Parameter":
        """The parts joined along their first axis."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        bound = 1.7 * shape[-1] ** -0.5 if len(shape) > 1 else 0.85
        return cls(Field(shape, dtype, (-bound, bound)), lambda is_stored: list(parts))

    @property
    def nbytes(self) -> int:
        return self.field.nbytes


Read = Callable[[Parameter], Tensor]
"""A source of weights: gives a parameter's values on the device."""


@attrs.frozen
class Matrix:
    """A weight record, as a parameter for each of its tensors."""

    record: type[Weight]
    parameters: dict[str, Parameter]

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def read(self, read: Read) -> Weight:
        tensors = {name: read(parameter) for name, parameter in self.parameters.items()}
        if "input_scale" in tensors:
            # Fused projections each store one for their common input. The largest clips nothing.
            tensors["input_scale"] = tensors["input_scale"].amax(-1)
        return self.record(**tensors)
