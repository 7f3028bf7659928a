"""The tensors that a model needs, in terms of the ones that a checkpoint stores."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats import Field, Weight


class Slice(NamedTuple):
    """Some of a layer's inputs or outputs."""

    start: int
    size: int
    whole: int


Extent = int | Slice
"""A slice of a layer's inputs or outputs, or as a plain number, all of them."""


def size_of(extent: Extent) -> int:
    return extent.size if isinstance(extent, Slice) else extent


def whole_of(extent: Extent) -> int:
    return extent.whole if isinstance(extent, Slice) else extent


def range_of(extent: Extent) -> range:
    start = extent.start if isinstance(extent, Slice) else 0
    return range(start, start + size_of(extent))


class Rule(NamedTuple):
    """What the values of a stored tensor must satisfy."""

    holds: Callable[[Tensor], Tensor]
    """A stack of such tensors -> a stack of booleans, all of which must be true."""

    problem: str
    """What is wrong otherwise. It is worded to follow the tensor's name."""


class Region(NamedTuple):
    """The part of a stored tensor that one rank reads.

    It consists of runs of `run` values that start `pitch` apart, beginning at the value `first`.
    """

    whole: tuple[int, ...]
    first: int
    run: int
    pitch: int


@attrs.frozen
class Stored:
    """A tensor in the checkpoint, and how to read it."""

    name: str
    """Its key, without the prefix that a writer puts before the language model."""

    shape: tuple[int, ...]
    """The shape of what is read."""

    dtype: torch.dtype | None = None
    """None accepts float32, bfloat16 and float16."""

    convert: Callable[[Tensor], Tensor] | None = None
    """Converts a stack of such tensors from the writer's layout to ours, if the two differ.

    Parts are stacked only if they have the same function, so it should not be a fresh closure.
    """

    row_bytes: int | None = None
    """The bytes in a row without its padding, if the file packs the record's bytes into words."""

    region: Region | None = None
    """Which part of the stored tensor is read, if not all of it."""

    aliases: tuple[str, ...] = ()
    """The keys under which other writers keep it."""

    other_dtypes: tuple[torch.dtype, ...] = ()
    """Further dtypes that its conversion takes."""

    rule: Rule | None = None

    cut: Callable[[range, range], Callable[[Tensor], Tensor]] | None = None
    """For a small tensor that every rank reads whole: (outputs, inputs) -> its `convert`."""

    @classmethod
    def scalar(cls, name: str, copies: int = 1, aliases: tuple[str, ...] = ()) -> "Stored":
        """One stored number, repeated so that each of a projection's rows has its own."""
        return cls(name, (), convert=_repeated(copies), aliases=aliases)

    @classmethod
    def rows(cls, name: str, rows: Extent, *rest: int) -> "Stored":
        """Some or all of the rows of an unquantized tensor."""
        return cls(name, (size_of(rows), *rest)).within((whole_of(rows), *rest), rows)

    def within(self, whole: tuple[int, ...], place: Extent, sections: int = 1) -> "Stored":
        """Make this the slice `place` of a stored tensor whose shape `whole` differs on one axis.

        That axis may count words or groups. If it consists of several `sections`, such as gate and
        up, the slice is taken from each.
        """
        if not isinstance(place, Slice) or whole == self.shape:
            return self
        (axis,) = (axis for axis, size in enumerate(whole) if size != self.shape[axis])
        run, pitch = (math.prod(shape[axis:]) // sections for shape in (self.shape, whole))
        return attrs.evolve(self, region=Region(whole, place.start * run // place.size, run, pitch))

    def of_stack(self, name: str, index: int, count: int) -> "Stored":
        """Find this tensor in the stored tensor `name`, which stacks `count` like it."""
        size = math.prod(self.whole_shape)
        whole, first, run, pitch = self.region or Region(self.shape, 0, size, size)
        region = Region((count, *whole), index * size + first, run, pitch)
        return attrs.evolve(self, name=name, region=region)

    def stacked(self, count: int) -> "Stored":
        """This tensor of each of the `count` that are stacked under its name."""
        region = self.region and self.region._replace(whole=(count, *self.region.whole))
        return attrs.evolve(self, shape=(count, *self.shape), region=region)

    def as_stored(self, is_stored: Callable[[str], bool]) -> "Stored":
        """This tensor under the first of its names that the checkpoint has."""
        if not self.aliases or is_stored(self.name):
            return self
        return attrs.evolve(self, name=next(filter(is_stored, self.aliases), self.name))

    @property
    def is_staged(self) -> bool:
        """Whether it is read into a tensor of its own, to be checked or converted there."""
        return bool(self.convert or self.rule)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.region.whole if self.region else self.shape

    @property
    def count(self) -> int:
        """How many values are moved."""
        return self.shape[0] * self.row_bytes if self.row_bytes else math.prod(self.shape)


@functools.cache
def _repeated(copies: int) -> Callable[[Tensor], Tensor]:
    return lambda stack: stack[:, None].expand(-1, copies)


Parts = Callable[[Callable[[str], bool]], list[Stored]]
"""Lists a parameter's parts. Its argument tells whether a name is stored, since writers differ."""


@attrs.frozen(eq=False)
class Parameter:
    """A tensor that is the concatenation of stored ones. Fusing projections needs nothing more."""

    field: Field
    parts: Parts
    quantized: bool = False
    """Whether a quantizer wrote it. Some leave a NaN or an infinity where they divided by 0."""

    is_converted: bool = False
    """Whether it is stored in another layout, and so is held twice while it is loaded."""

    row_values: int = 1
    """For a tensor of a weight record: how many values it has for each output."""

    default: float | None = None
    """For one that a checkpoint may leave out: its value when it has no parts."""

    implied: Parts = lambda is_stored: []
    """Stored tensors whose values follow from the config. They are checked, and then dropped."""

    source: str = ""
    """The settings that call for its parts. Errors about those quote it."""

    rearrange: Callable[[Tensor], Tensor] | None = None
    """Applied to the whole tensor once it has been read."""

    @classmethod
    def stored_as(
        cls, dtype: torch.dtype, *parts: Stored, typical: tuple[float, float] | None = None
    ) -> "Parameter":
        """The parts joined along their first axis. `typical` is the range of random values."""
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        bound = 1.7 * shape[-1] ** -0.5 if len(shape) > 1 else 0.85
        return cls(Field(shape, dtype, typical or (-bound, bound)), lambda is_stored: [*parts])

    def reordered(self, order: Sequence[int], axis: int) -> "Parameter":
        """The parameter whose place i along the axis has what is stored at `order[i]`."""

        def rearrange(tensor: Tensor) -> Tensor:
            return tensor.index_select(axis, torch.tensor(order, device=tensor.device))

        return attrs.evolve(self, rearrange=rearrange, is_converted=True)

    @property
    def nbytes(self) -> int:
        return self.field.nbytes

    def contradiction(self, problem: str) -> ArchfitError:
        """The error for a stored tensor that is not what the config describes."""
        return ArchfitError(f"{problem} ({self.source})" if self.source else problem)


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

    def reordered(self, order: Sequence[int], axis: int) -> "Matrix":
        """The matrix with its rows in another order. In a bank they are axis 1, and else axis 0."""
        by_row = {
            name: parameter.reordered(order, axis)
            for name, parameter in self.parameters.items()
            if not (parameter.field.merge or parameter.field.per_projection)
        }
        return Matrix(self.record, self.parameters | by_row)

    def read(self, read: Read) -> Weight:
        tensors = {}
        for name, parameter in self.parameters.items():
            tensor, merge = read(parameter), parameter.field.merge
            tensors[name] = merge(tensor) if merge else tensor
        return self.record(**tensors)
