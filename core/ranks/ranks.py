"""What ranks do together: exchange objects, reduce and gather tensors, and shut down."""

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
from core.ranks.communicators import Communicator, HostCommunicator
from core.ranks.watchdog import Shutdown, Watchdog

T = TypeVar("T")

_IDLE_TIMEOUT = timedelta(days=365)  # a rank may well wait for its user


class _Refusal(NamedTuple):
    problem: str


class Ranks:
    """This process's rank. All ranks must make the same calls in order, one thread at a time."""

    def __init__(self, size: int, device: DeviceLike) -> None:
        try:
            world.initialize(size)
            # This group comes first, since the others' timeouts do not suit a rank that starts
            # late.
            tensors = HostCommunicator(world.TIMEOUT)
            self._control = HostCommunicator(_IDLE_TIMEOUT)
            self._loops = HostCommunicator(_IDLE_TIMEOUT)
            self._groups: list[Communicator] = [self._control, self._loops, tensors]
            self._watchdog = Watchdog(self._groups)
        except (RuntimeError, ValueError) as error:
            raise ArchfitError(f"the {size} ranks did not meet: {summarize(error)}") from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._tensors: Communicator = tensors
        with self.closing_on_error():
            if size != self.size:
                raise ArchfitError(f"tensor_parallel is {size}, but there are {self.size} ranks")
            self.device = world.own_device(device)
            found, _ = resolve_device(self.device)
            if found.is_gpu:  # Otherwise every rank would open a context on GPU 0.
                torch.cuda.set_device(found.torch_device)
            locations = self.exchange("starting", location := world.Location.on(found))
            self.on_host = sum(other.host == location.host for other in locations)
            self.on_memory = self.on_host if found.unified_memory else locations.count(location)
            """How many ranks use this one's device memory, itself included."""

            self.without_nccl = _why_not_nccl(locations)
            """Why tensors go through the host, if they do."""

            if self.without_nccl is None:
                self._start_nccl(found.torch_device)

    def exchange(self, doing: str, value: T) -> list[T]:
        """Return every rank's value.

        If one is `doing` something else, all raise and stay in step.
        """
        found = self._gather_objects(doing, value)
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
        """Report an error in place of an exchange, which then raises on the other ranks."""
        self._gather_objects(doing, _Refusal(_describe(error)))

    def meet(self, value: T) -> list[T]:
        """Return every rank's value. It is for the engines' loops, while callers use `exchange`."""
        with self._communicating():
            return self._loops.all_gather_object(value)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks. It may overwrite `x`."""
        with self._communicating():
            return self._tensors.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, as [ranks, *x.shape]."""
        with self._communicating():
            return self._tensors.all_gather(x)

    @property
    def has_shut_down(self) -> bool:
        """Whether a rank has closed or failed."""
        return self._watchdog.shutdown is not None

    def require_intact(self) -> None:
        """Raise if a rank has failed. Aborted NCCL kernels give wrong results without an error."""
        if (shutdown := self._watchdog.shutdown) and not shutdown.is_orderly:
            raise ArchfitError(shutdown.reason)

    def fail(self, error: BaseException) -> Shutdown:
        """Tell the other ranks that this one has failed, so that none goes on waiting for it."""
        return self._watchdog.leave(Shutdown(f"rank {self.rank} failed: {_describe(error)}"))

    def close(self) -> None:
        """Shut down. Call it once the device is idle, and no graph holds a collective."""
        if self._groups:
            self._watchdog.leave(Shutdown(f"rank {self.rank} has closed its LLM", is_orderly=True))
            self._watchdog.close()
            self._control.abort()
            while self._groups:
                self._groups.pop().close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            self.close()
            raise

    def _start_nccl(self, device: torch.device) -> None:
        """Create the NCCL group and run a first all-reduce, since NCCL connects only then."""
        with self._communicating(), torch.cuda.device(device):
            self._tensors = Communicator("nccl", world.TIMEOUT)
            self._groups.append(self._tensors)
            self._tensors.all_reduce(torch.zeros(1, device=device)).item()

    def _gather_objects(self, doing: str, value: object) -> list[tuple[str, Any]]:
        if shutdown := self._watchdog.shutdown:
            # This releases the ranks that began this exchange before they heard of the shutdown.
            self._control.abort()
            raise ArchfitError(shutdown.reason)
        with self._communicating():
            return self._control.all_gather_object((doing, value))

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """Wrap a collective. Its error says only that it broke, so raise the watchdog's reason."""
        self.require_intact()
        try:
            yield
        except BaseException as error:
            shutdown = self.fail(error)
            self._control.abort()
            if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, RuntimeError):
                raise
            raise ArchfitError(shutdown.reason) from error


def _why_not_nccl(locations: list[world.Location]) -> str | None:
    if not all(location.card for location in locations):
        return "a rank runs on the CPU"
    if len(set(locations)) < len(locations):
        return "ranks share a card, which NCCL refuses"
    return None if dist.is_nccl_available() else "this torch has no NCCL"


def _difference(ours: Any, theirs: Any) -> tuple[str, object, object] | None:
    """Return the path of the first difference, and what each side has there."""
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


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ArchfitError) else summarize(error)
