"""From noisy timings to a winner that the next run is likely to pick too."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from core.tuning.timing import Stopwatch

_HEATS, _FINALS = 3, 8
_OUT_OF_REACH = 1.15
"""A candidate that takes this much longer than the fastest in the heats is timed no further."""

_LEAST_GAIN, _NEAR_TIE = 0.02, 0.01


def race(stopwatches: Sequence[Stopwatch]) -> tuple[int, list[float]]:
    """The winner's index, and everyone's median. The first is the default."""
    times: list[list[float]] = [[] for _ in stopwatches]

    def run(field: Sequence[int], rounds: int) -> None:
        for turn in range(rounds):  # interleaved, so that a drifting clock treats all alike
            first = turn % len(field)
            for index in [*field[first:], *field[:first]]:
                times[index].append(stopwatches[index]())

    run(range(len(times)), _HEATS)
    reach = _OUT_OF_REACH * min(map(median, times))
    finalists = [index for index, own in enumerate(times) if index == 0 or min(own) <= reach]
    if len(finalists) > 1:
        run(finalists, _FINALS)
    return _winner({index: times[index] for index in finalists}), list(map(median, times))


def noise(times: Sequence[float]) -> float:
    """The relative standard deviation, from the median deviation, which outliers do not move."""
    middle = median(times)
    return 1.4826 * median(abs(time - middle) for time in times) / middle


def _winner(times: Mapping[int, Sequence[float]]) -> int:
    def beats(one: int, other: int, floor: float) -> bool:
        margin = max(floor, math.hypot(noise(times[one]), noise(times[other])))
        return median(times[one]) * (1 + margin) < median(times[other])

    better = [index for index in times if beats(index, 0, _LEAST_GAIN)] or [0]
    fastest = min(better, key=lambda index: median(times[index]))
    return next(index for index in better if not beats(fastest, index, _NEAR_TIE))
