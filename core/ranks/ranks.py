"""What ranks do together: exchange facts, add and gather tensors, and end."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from core.device import DeviceLike, resolve_device
from core.errors import ArchfitError, summarize
from core.ranks import world
from core.ranks.links import HostLink, Link
from core.ranks.watch import Ending, Watch

T = TypeVar("T")

_BETWEEN_CALLS = timedelta(days=365)  # a rank may well wait for its user


class _Refusal(NamedTuple):
    problem: str


class Ranks:
    """All must make the same calls in the same order, from one thread at a time."""

    def __init__(self, size: int, device: DeviceLike) -> None:
        try:
            world.enter(size)
            tensors = HostLink(world.PATIENCE)  # first, as the others' timeouts suit no latecomer
            self._words = HostLink(_BETWEEN_CALLS)
            self._links: list[Link] = [self._words, tensors]
            self._watch = Watch(self._links)
        except (RuntimeError, ValueError) as error:
            raise ArchfitError(f"the {size} ranks did not meet: {summarize(error)}") from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.exchanges = 0
        """How many there have been, which is the same on every rank."""

        self._tensors: Link = tensors
        with self.closing_on_error():
            if size != self.size:
                raise ArchfitError(f"tensor_parallel is {size}, but there are {self.size} ranks")
            self.device = world.own_device(device)
            found, _ = resolve_device(self.device)
            if found.is_gpu:  # or every rank would take memory for a context on the first card
                torch.cuda.set_device(found.torch_device)
            seats = self.exchange("starting", seat := world.Seat.on(found))
            self.on_host = sum(other.host == seat.host for other in seats)
            self.on_memory = self.on_host if found.unified_memory else seats.count(seat)
            """The ranks that draw on this one's device memory, itself included."""

            self.without_nccl = _against_nccl(seats)
            """Why tensors go through the host, if they do."""

            if self.without_nccl is None:
                self._start_nccl(found.torch_device)

    def exchange(self, doing: str, value: T) -> list[T]:
        """Every rank's value. If one is `doing` something else, all raise and stay in step."""
        found = self._swap(doing, value)
        for rank, (theirs, answer) in enumerate(found):
            if isinstance(answer, _Refusal):
                raise ArchfitError(f"rank {rank} refused {theirs}: {answer.problem}")
            if theirs != found[0][0]:
                raise ArchfitError(
                    f"every rank must make the same calls, but rank 0 is at {found[0][0]} "
                    f"and rank {rank} at {theirs}"
                )
        return [answer for _, answer in found]

    def require_same(self, doing: str, facts: Mapping[str, object]) -> None:
        first, *others = self.exchange(doing, facts)
        for rank, other in enumerate(others, start=1):
            if difference := _difference(first, other):
                name, ours, theirs = difference
                raise ArchfitError(
                    f"the ranks disagree in {doing}: {name.removeprefix('.')} is "
                    f"{reprlib.repr(ours)} on rank 0, and {reprlib.repr(theirs)} on rank {rank}"
                )

    def refuse(self, doing: str, error: Exception) -> None:
        """In the place of an exchange, which then raises on the other ranks."""
        self._swap(doing, _Refusal(_in_words(error)))

    def add(self, x: Tensor) -> Tensor:
        """The sum over the ranks, which may take the place of `x`."""
        with self._talking():
            return self._tensors.add(x)

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        with self._talking():
            return self._tensors.gather(x)

    def require_intact(self) -> None:
        """Before a result is trusted: NCCL's kernels end without an error when they are cut off."""
        if (ending := self._watch.ending) and not ending.is_orderly:
            raise ArchfitError(ending.reason)

    def fail(self, error: BaseException) -> Ending:
        """This rank is out of step for good, so none may go on waiting for it."""
        return self._watch.leave(Ending(f"rank {self.rank} failed: {_in_words(error)}"))

    def close(self) -> None:
        """Once the device is idle, and no graph holds a collective."""
        if self._links:
            self._watch.leave(Ending(f"rank {self.rank} has closed its LLM", is_orderly=True))
            self._watch.close()
            self._words.cut()
            while self._links:
                self._links.pop().close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            self.close()
            raise

    def _start_nccl(self, device: torch.device) -> None:
        """With a first sum, since NCCL connects only then."""
        with self._talking(), torch.cuda.device(device):
            self._tensors = Link("nccl", world.PATIENCE)
            self._links.append(self._tensors)
            self._tensors.add(torch.zeros(1, device=device)).item()

    def _swap(self, doing: str, value: object) -> list[tuple[str, Any]]:
        if ending := self._watch.ending:
            self._words.cut()  # for the ranks that began this exchange before they heard of it
            raise ArchfitError(ending.reason)
        self.exchanges += 1
        with self._talking():
            return self._words.swap((doing, value))

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """A link tells only that it broke, and the watch knows why."""
        self.require_intact()
        try:
            yield
        except BaseException as error:
            ending = self.fail(error)
            self._words.cut()
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, RuntimeError):
                raise
            raise ArchfitError(ending.reason) from error


def _against_nccl(seats: list[world.Seat]) -> str | None:
    if not all(seat.card for seat in seats):
        return "a rank runs on the CPU"
    if len(set(seats)) < len(seats):
        return "ranks share a card, which NCCL refuses"
    return None if dist.is_nccl_available() else "this torch has no NCCL"


def _difference(ours: Any, theirs: Any) -> tuple[str, object, object] | None:
    """The first place where they differ, and what each has there."""
    if ours == theirs:
        return None
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        members = [(f".{key}", ours.get(key), theirs.get(key)) for key in [*ours, *theirs]]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        members = [(f"[{index}]", one, theirs[index]) for index, one in enumerate(ours)]
    else:
        return None if repr(ours) == repr(theirs) == "nan" else ("", ours, theirs)
    for name, one, other in members:
        if found := _difference(one, other):
            return name + found[0], found[1], found[2]
    return None


def _in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, ArchfitError) else summarize(error)
