"""From noisy timings to a winner that the next run is likely to pick too."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from core.tuning.timing import Stopwatch

_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 8
_CUTOFF = 1.15
"""After the first rounds, a candidate that takes this much longer than the fastest is dropped."""

_MIN_GAIN, _NEAR_TIE = 0.02, 0.01


def race(stopwatches: Sequence[Stopwatch]) -> tuple[int, list[float]]:
    """Return the winner's index, and each candidate's median time. The first is the default."""
    times: list[list[float]] = [[] for _ in stopwatches]

    def run(candidates: Sequence[int], rounds: int) -> None:
        for turn in range(rounds):  # Interleaving lets a drifting clock affect all alike.
            first = turn % len(candidates)
            for index in [*candidates[first:], *candidates[:first]]:
                times[index].append(stopwatches[index]())

    run(range(len(times)), _FIRST_ROUNDS)
    cutoff = _CUTOFF * min(map(median, times))
    finalists = [index for index, own in enumerate(times) if index == 0 or min(own) <= cutoff]
    if len(finalists) > 1:
        run(finalists, _FINAL_ROUNDS)
    return _winner({index: times[index] for index in finalists}), list(map(median, times))


def noise(times: Sequence[float]) -> float:
    """The relative standard deviation, from the median deviation, which outliers do not move."""
    middle = median(times)
    return 1.4826 * median(abs(time - middle) for time in times) / middle


def _winner(times: Mapping[int, Sequence[float]]) -> int:
    def beats(one: int, other: int, floor: float) -> bool:
        margin = max(floor, math.hypot(noise(times[one]), noise(times[other])))
        return median(times[one]) * (1 + margin) < median(times[other])

    better = [index for index in times if beats(index, 0, _MIN_GAIN)] or [0]
    fastest = min(better, key=lambda index: median(times[index]))
    return next(index for index in better if not beats(fastest, index, _NEAR_TIE))
