"""What all exercises have in common."""

import abc
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.ops import Request
from core.ops.table import OPERATIONS, Keywords
from core.testing.tensors import Rng

R = TypeVar("R", bound=Request)


@attrs.frozen(kw_only=True)
class Reach:
    """Upper bounds on the size of a trial's calls."""

    rows: int
    sequences: int
    context: int = 32768
    """The longest context. With more, the reference's scores would outgrow a small card."""


@attrs.frozen
class Call:
    label: str
    make_arguments: Callable[[], tuple[Any, ...]]
    """Makes new random arguments, of the same shapes each time."""

    apply: Callable[..., Any] = lambda op, *arguments: op(*arguments)

    def laid_out(self, strided: bool) -> "Call":
        """The same call, with gaps between the rows of its matrices only if `strided`."""

        def lay_out(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.dim() < 2:
                return value
            if not strided:
                return value.contiguous()
            wide = F.pad(value, [0, 16] * (value.dim() - 1), value=torch.nan)
            return wide[tuple(map(slice, value.shape))]

        label = f"{self.label}, {'strided' if strided else 'contiguous'}"
        return Call(label, lambda: tuple(map(lay_out, self.make_arguments())), self.apply)


@attrs.frozen
class Variation:
    """A kind of request that the kit tries, even if a backend's own tests name none."""

    is_covered_by: Callable[[Any], bool]
    changes: Sequence[Keywords]
    """Ways to turn a request into one of this kind. The first that the backend admits is used."""

    @classmethod
    def needing(cls, op: str, *features: str) -> Self:
        """A request that needs all these features. One that has some of them may keep those."""
        each = [OPERATIONS[op].features[name] for name in features]
        together = {field: value for change in each for field, value in change.items()}
        return cls(lambda request: request.features.issuperset(features), [together, *each])


@attrs.frozen
class Exercise(abc.ABC, Generic[R]):
    samples: ClassVar[Sequence[Keywords]] = ({},)
    """The kit's default requests, which are small: a regular one and an odd one."""

    variations: ClassVar[Sequence[Variation]] = ()

    request: R
    rng: Rng
    reach: Reach

    def weights(self) -> Any:
        return None

    def prepare(self, built: Any) -> Any:
        """Turn what a backend builds into the object that the calls are applied to."""
        return built

    def reference(self) -> Any:
        """What gives the expected results, for an operation with no reference backend."""
        return None

    @abc.abstractmethod
    def step(self, rows: int) -> list[Call]:
        """The calls of a decode step, which is what a graph captures."""

    def captured_calls(self) -> Iterator[Call]:
        """The calls that are captured in graphs, and replayed with new arguments."""
        for rows in self.graph_sizes():
            yield from self.step(rows)

    def largest(self) -> list[Call]:
        return self.step(self.reach.rows)

    def calls(self) -> Iterator[Call]:
        """The calls that verification runs."""
        for rows in (1, 2, 3, 17, 33, 64, 65):
            yield from self.step(rows) if rows < self.reach.rows else ()
        yield from self.largest()
        for rows in sorted({min(rows, self.reach.rows) for rows in (2, 33, self.reach.rows)}):
            yield from (call.laid_out(strided=True) for call in self.step(rows))

    def edge_calls(self) -> Iterator[Call]:
        """Further calls that only the kit runs. They find faults that do not depend on the card."""
        yield from ()

    def row_counts(self) -> tuple[list[int], list[int]]:
        """The required and the optional sizes of `step`, for an operation with independent rows."""
        return [], []

    def batch_sizes(self) -> list[int]:
        """The engine's batch sizes up to 32, an odd one, powers of two, and the largest."""
        most = min(self.reach.sequences, self.reach.rows)
        sizes = {7, 24, most, *(1 << bit for bit in range(most.bit_length()))}
        return sorted(size for size in sizes if size <= most)

    def graph_sizes(self) -> list[int]:
        return sorted({*self.batch_sizes(), self.reach.rows})


def exercise_class(op: str) -> type[Exercise[Any]]:
    found: type[Exercise[Any]] = pkgutil.resolve_name(f"{__package__}.{OPERATIONS[op].exercise}")
    return found


def exercise_for(request: Request, rng: Rng, reach: Reach) -> Exercise[Any]:
    return exercise_class(request.op)(request, rng, reach)
