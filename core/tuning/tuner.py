"""Finding the plans of one shape: on random weights, among the tactics that prove right."""

import copy
import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import attrs
import torch

from core.cuda.sizes import divide_up
from core.device import Device
from core.device.allocation import is_out_of_memory
from core.device.cap import room_under_cap
from core.errors import ArchfitError, summarize, warn_once
from core.isolation import Finding
from core.ops import Request
from core.tuning import timing
from core.tuning.document import Plan, blank_plan
from core.tuning.race import race
from core.tuning.tactics import Specialize, Tactic
from core.tuning.tunable import Tunable

T = TypeVar("T")

_WORKLOAD = "core.testing.trial:Workload"
"""The workload is imported by name: it belongs to the test kit, which only tuning needs."""

_MAX_COPIES = 24
_FEW_ROWS, _CALLS_OF_FEW_ROWS, _CALLS = 64, 24, 8
"""Calls in a burst: enough that dependent launches overlap as they do in a model."""

_MANY_ROWS = 2048
"""Beyond this, a burst has fewer calls, so that it takes no longer than one of this many rows.

It need not visit every copy of the weights, as such a call does not wait for memory.
"""


class Workload(Protocol):
    weights: Any
    weight_bytes: int

    def run(self, op: Any, rows: int) -> object: ...

    def check(self, op: Any, rows: int) -> None:
        """Raises a Finding unless the result is right, and the same every time."""


class Tuner:
    """Holds device memory while it lives. All its use must be within `timing.alone`."""

    def __init__(self, tunable: Tunable, largest: Request) -> None:
        """Prepare to tune the key `largest`, and those that differ only in having fewer rows."""
        self._tunable, device = tunable, tunable.device
        make = pkgutil.resolve_name(_WORKLOAD)
        self._work: Workload = make(largest, device, tunable.quantizes_inputs)
        # A backend may keep the very tensors that it gets.
        weights = (copy.deepcopy(self._work.weights) for _ in range(self._copies()))
        self._first, *self._others = (tunable.pack(largest, own) for own in weights)
        self._ops: dict[str, Any] = {}
        """Each tactic's op or fault. It is keyed by repr, as tuples of two classes can be equal."""

    def compile(self, tactics: Iterable[Tactic]) -> None:
        """Compile the new tactics. A failure is recorded, and reported when its tactic is tried."""
        new = (tactic for tactic in tactics if repr(tactic) not in self._ops)
        self._ops |= specialize_each(self._first, new, self._tunable.device)

    def tune(self, key: Request) -> Plan:
        name, candidates = self._tunable.name, self._tunable.candidates(key)
        self.compile(candidates)
        faults = [(tactic, self._fault(tactic, key.max_rows)) for tactic in candidates]
        right = [tactic for tactic, fault in faults if fault is None]
        if not right:
            lines = (f"  {tactic}: {fault}" for tactic, fault in faults)
            raise ArchfitError("\n".join([f"no tactic of {name} is right for {key}:", *lines]))
        for tactic, fault in faults:
            if fault:
                warn_once(f"{name} does without {tactic} for {key}: {fault}")

        winner, times = 0, {}
        if len(right) > 1:
            winner, seconds = race(self.stopwatches(right, key.max_rows))
            times = {"winner": round(seconds[winner] * 1e6, 2)}
            if right[0] is candidates[0]:
                times["default"] = round(seconds[0] * 1e6, 2)
        return attrs.evolve(blank_plan(key), tactic=right[winner]._asdict(), microseconds=times)

    def stopwatches(self, tactics: Sequence[Tactic], rows: int) -> list[timing.Stopwatch]:
        """Time each tactic in bursts over all the weights' copies, so that none is found in L2."""
        self.compile(tactics)
        least = _CALLS_OF_FEW_ROWS if rows <= _FEW_ROWS else _CALLS
        others, bursts = self._others, []
        if rows > _MANY_ROWS:
            least = divide_up(_CALLS * _MANY_ROWS, rows)
            others = others[: least - 1]
        for tactic in tactics:
            if isinstance(first := self._ops[repr(tactic)], str):
                raise ArchfitError(f"{self._tunable.name} failed to build {tactic}: {first}")
            ops = [first, *(other(tactic) for other in others)]
            calls = [functools.partial(self._work.run, op, rows) for op in ops]
            for call in calls:  # A first call may load a kernel, or allocate a workspace.
                call()
            bursts.append(calls * divide_up(least, len(calls)))
        return timing.stopwatches(bursts, self._tunable.device, self._tunable.capturable)

    def _fault(self, tactic: Tactic, rows: int) -> str | None:
        def check() -> None:
            for count in sorted({rows, rows * 3 // 4 | 1}):
                self._work.check(op, count)

        op = self._ops[repr(tactic)]
        return op if isinstance(op, str) else attempt(check)

    def _copies(self) -> int:
        """Count the copies of the weights that exceed twice L2, within half of the free memory."""
        if (index := self._tunable.device.index) is None:
            return 1
        size, cache = self._work.weight_bytes, torch.cuda.get_device_properties(index).L2_cache_size
        reusable = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        free = min(torch.cuda.mem_get_info(index)[0] + reusable, room_under_cap(index))
        return max(1, min(2 * int(cache) // size + 1, free // 2 // size, _MAX_COPIES))


def specialize_each(
    specialize: Specialize, tactics: Iterable[Tactic], device: Device
) -> dict[str, Any]:
    """Build the tactics in parallel, and return each one's op or fault by its repr."""

    def one(tactic: Tactic) -> Any:
        with timing.on_tuning_stream(device):
            return attempt(lambda: specialize(tactic))

    distinct = {repr(tactic): tactic for tactic in tactics}
    with ThreadPoolExecutor() as pool:
        return dict(zip(distinct, pool.map(one, distinct.values()), strict=True))


def attempt(function: Callable[[], T]) -> T | str:
    """Return the result, or the failure as text: an exception would keep the copies alive."""
    try:
        return function()
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        return str(error) if isinstance(error, Finding | ArchfitError) else summarize(error)
