"""The time of a call in a replayed CUDA graph, on the tuner's stopwatch."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from core import Device
from core.tuning.timing import Burst, Stopwatch, alone, stopwatches

REPLAYS = 21
ROTATED_BYTES = 400e6
"""What a graph's calls should read between two uses of the same data: far more than any L2."""


@attrs.define
class Kept:
    """A call that keeps its result. Otherwise a graph's calls all write to one cached buffer."""

    call: Callable[[], Any]
    result: Any = None

    def __call__(self) -> Any:
        self.result = self.call()
        return self.result


@contextlib.contextmanager
def captured(bursts: Sequence[Burst], device: Device) -> Iterator[list[Stopwatch]]:
    """A graph of each burst. Its calls have then run twice: eagerly, and in a first replay."""
    with alone(device), torch.inference_mode(False):  # in which fla-core would cache no indices
        for burst in bursts:
            for call in burst:
                call()
        yield stopwatches(bursts, device, capturable=True)


def seconds_per_call(
    bursts: Sequence[Burst], device: Device, before: Callable[[], object] = lambda: None
) -> list[float]:
    """Each burst's median. They take turns, and `before` runs untimed ahead of every round."""
    rounds = []
    with captured(bursts, device) as watches:
        for _ in range(REPLAYS):
            before()
            rounds.append([watch() for watch in watches])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
