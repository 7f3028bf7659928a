"""How the benchmarks measure time.

`time_calls` repeats calls and gives every sample. `wall_clock` times something that happens once,
such as a first load. Decode and serving are timed by the code behind `archfit bench`.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import attrs
import torch

from core import Device
from core.tuning.timing import Burst, Stopwatch, alone, stopwatches

T = TypeVar("T")

Method = Literal["graph", "eager"]
"""How a burst, which is a list of calls made back to back, is timed on a GPU.

graph: the device's time for one replay of a CUDA graph, as the tuner measures it. The card rests
    after a long replay, so that it stays below its power limit.
eager: the wall-clock time of plain calls, so the cost of launching counts.

On a CPU, both are the wall-clock time.
"""

ROUNDS = 21
ROTATED_BYTES = 400e6
"""What a graph's calls should read between two uses of the same data: far more than any L2."""

GRAPH_SETUP_RUNS = 2
"""How often the "graph" method runs a burst before its rounds: eagerly, and in a first replay."""


@attrs.define
class KeepResult:
    """A call that keeps its result. Otherwise a graph's calls all write to one cached buffer."""

    call: Callable[[], Any]
    result: Any = None

    def __call__(self) -> Any:
        self.result = self.call()
        return self.result


@attrs.define
class Elapsed:
    seconds: float = 0.0


@contextlib.contextmanager
def wall_clock(where: torch.device | None = None) -> Iterator[Elapsed]:
    """Time a block. If a GPU is given, the clock starts and stops with that GPU idle."""
    elapsed = Elapsed()
    _synchronize(where)
    start = time.perf_counter()
    yield elapsed
    _synchronize(where)
    elapsed.seconds = time.perf_counter() - start


def take_turns(
    measurements: Sequence[Callable[[], T]],
    rounds: int,
    before: Callable[[], object] | None = None,
) -> list[list[T]]:
    """Each measurement's results. They alternate, so that a drift in speed affects all alike."""
    results: list[list[T]] = [[] for _ in measurements]
    for _ in range(rounds):
        if before:
            before()
        for own, measure in zip(results, measurements, strict=True):
            own.append(measure())
    return results


def time_calls(
    bursts: Sequence[Burst],
    device: Device,
    method: Method = "graph",
    *,
    rounds: int = ROUNDS,
    warm_up: int = 0,
    before: Callable[[], object] | None = None,
) -> list[list[float]]:
    """For each burst, the seconds per call in each round.

    The first `warm_up` rounds are extra and are discarded. `before` runs untimed ahead of a round.
    """
    with _stopwatches(bursts, device, method) as watches:
        return [times[warm_up:] for times in take_turns(watches, warm_up + rounds, before)]


def medians(samples: Sequence[Sequence[float]]) -> list[float]:
    return [statistics.median(times) for times in samples]


def pinned_bandwidth(device: Device) -> float:
    """The bytes per second of a large copy from pinned host memory to the GPU."""
    source = torch.zeros(256 << 20, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device=device.torch_device)
    copy = functools.partial(target.copy_, source, non_blocking=True)
    [seconds] = medians(time_calls([[copy]], device))
    return source.nbytes / seconds


@contextlib.contextmanager
def _stopwatches(
    bursts: Sequence[Burst], device: Device, method: Method
) -> Iterator[list[Stopwatch]]:
    if method == "graph":
        # `alone` enters inference mode, in which fla-core would not cache its indices.
        with alone(device), torch.inference_mode(False):
            for burst in bursts:
                _run(burst)
            yield stopwatches(bursts, device, capturable=True)
    else:
        yield [functools.partial(_eager_seconds, burst, device) for burst in bursts]


def _eager_seconds(burst: Burst, device: Device) -> float:
    with wall_clock(device.torch_device) as elapsed:
        _run(burst)
    return elapsed.seconds / len(burst)


def _run(burst: Burst) -> None:
    for call in burst:
        call()


def _synchronize(where: torch.device | None) -> None:
    if where is not None and where.type == "cuda":
        torch.cuda.synchronize(where)
