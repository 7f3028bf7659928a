"""What all exercises have in common."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import attrs

from core.ops import Request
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


@attrs.frozen
class Exercise(abc.ABC, Generic[R]):
    request: R
    draw: Draw
    reach: Reach

    def weights(self) -> Any:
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

    def edge_calls(self) -> Iterator[Call]:
        """What the kit adds: faults that do not depend on the card."""
        yield from ()

    def row_counts(self) -> list[int]:
        """Further sizes of `step`, if it is one call whose rows do not affect each other."""
        return []

    def graph_sizes(self) -> list[int]:
        sizes = {1, 2, 7, self.reach.sequences, self.reach.rows}
        return sorted(size for size in sizes if size <= self.reach.rows)
