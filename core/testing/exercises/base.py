"""What all exercises have in common."""

import abc
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.ops import Request
from core.ops.table import OPERATIONS, Keywords
from core.testing.tensors import Draw

R = TypeVar("R", bound=Request)


@attrs.frozen(kw_only=True)
class Reach:
    """How large calls get."""

    rows: int
    sequences: int
    context: int = 32768
    """At most. The reference's scores would outgrow a small card."""


@attrs.frozen
class Call:
    label: str
    draw: Callable[[], tuple[Any, ...]]
    """Gives arguments of the same shapes and other values each time."""

    apply: Callable[..., Any] = lambda op, *arguments: op(*arguments)

    def laid_out(self, strided: bool) -> "Call":
        """With gaps between the rows of its matrices, or without any."""

        def lay_out(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.dim() < 2:
                return value
            if not strided:
                return value.contiguous()
            wide = F.pad(value, [0, 16] * (value.dim() - 1), value=torch.nan)
            return wide[tuple(map(slice, value.shape))]

        label = f"{self.label}, {'strided' if strided else 'contiguous'}"
        return Call(label, lambda: tuple(map(lay_out, self.draw())), self.apply)


@attrs.frozen
class Variation:
    """A kind of request that the kit tries, even if a backend's own tests name none."""

    is_covered_by: Callable[[Any], bool]
    changes: Sequence[Keywords]
    """Ways to turn a request into one of this kind. The first that the backend admits is used."""


@attrs.frozen
class Exercise(abc.ABC, Generic[R]):
    samples: ClassVar[Sequence[Keywords]] = ({},)
    """The kit's default requests, which are small: a regular one and an odd one."""

    variations: ClassVar[Sequence[Variation]] = ()

    request: R
    draw: Draw
    reach: Reach

    def weights(self) -> Any:
        return None

    def prepare(self, built: Any) -> Any:
        """From what a backend builds to what the calls are applied to."""
        return built

    def reference(self) -> Any:
        """What the calls are applied to for the right results, if no reference backend has it."""
        return None

    @abc.abstractmethod
    def step(self, rows: int) -> list[Call]:
        """The calls of a decode step, which is what a graph captures."""

    def largest(self) -> list[Call]:
        return self.step(self.reach.rows)

    def calls(self) -> Iterator[Call]:
        """What verification runs."""
        for rows in (1, 2, 3, 17, 33, 64, 65):
            yield from self.step(rows) if rows < self.reach.rows else ()
        yield from self.largest()
        for rows in sorted({min(rows, self.reach.rows) for rows in (2, 33, self.reach.rows)}):
            yield from (call.laid_out(strided=True) for call in self.step(rows))

    def edge_calls(self) -> Iterator[Call]:
        """What the kit adds: faults that do not depend on the card."""
        yield from ()

    def row_counts(self) -> tuple[list[int], list[int]]:
        """Sizes of `step` that must be tried and that may be, if its rows are independent."""
        return [], []

    def batch_sizes(self) -> list[int]:
        """The engine's up to 32, an odd one, and then powers of two up to the largest."""
        most = min(self.reach.sequences, self.reach.rows)
        sizes = {7, 24, most, *(1 << bit for bit in range(most.bit_length()))}
        return sorted(size for size in sizes if size <= most)

    def graph_sizes(self) -> list[int]:
        return sorted({*self.batch_sizes(), self.reach.rows})


def exercise_class(op: str) -> type[Exercise[Any]]:
    found: type[Exercise[Any]] = pkgutil.resolve_name(f"{__package__}.{OPERATIONS[op].exercise}")
    return found


def exercise_for(request: Request, draw: Draw, reach: Reach) -> Exercise[Any]:
    return exercise_class(request.op)(request, draw, reach)
