"""Replay the plans of several draws, interleaved, and say whether the draws agree within noise.

python -m benchmarks.kernels.compare_draws DRAW DRAW [DRAW ...]

Exits with 1 if they do not. A draw's time is that of one call of each of its plans. Its noise is
how far that time spreads over repeats, each of which is the median of a few rounds.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import (
    take_turns,
)
from core import ArchfitError, Device
from core.device import resolve_device
from core.ops import Request
from core.selection.draws import Draw, open_draw
from core.tuning import timing
from core.tuning.tuner import Tuner

REPEATS, ROUNDS = 5, 3

Times = list[list[float]]
"""Seconds, by draw and repeat."""


def replay(draws: Sequence[Draw], device: Device) -> Iterator[tuple[Request, Times]]:
    """Draws that have the same tactic for a key share its times."""
    shapes: dict[Request, list[Request]] = {}
    for key in draws[0].tactics:
        shapes.setdefault(attrs.evolve(key, max_rows=1), []).append(key)
    for keys in shapes.values():
        with timing.alone(device):
            tuner = Tuner(draws[0].offer.tunable(device), max(keys, key=lambda key: key.max_rows))
            tuner.compile(draw.tactics[key] for draw in draws for key in keys)
        for key in keys:
            tactics = {repr(draw.tactics[key]): draw.tactics[key] for draw in draws}
            with timing.alone(device):
                repeats = repeat(tuner.stopwatches(list(tactics.values()), key.max_rows))
            by_tactic = dict(zip(tactics, repeats, strict=True))
            yield key, [by_tactic[repr(draw.tactics[key])] for draw in draws]
        del tuner


def repeat(stopwatches: Sequence[timing.Stopwatch]) -> Times:
    return [
        [statistics.median(times[first : first + ROUNDS]) for first in range(0, len(times), ROUNDS)]
        for times in take_turns(stopwatches, REPEATS * ROUNDS)
    ]


def spread(times: Sequence[float]) -> float:
    return max(times) / min(times) - 1


def compare(paths: Sequence[Path]) -> bool:
    device, _ = resolve_device(None)
    draws = [open_draw(path, device) for path in paths]
    for one, other in itertools.pairwise(draws):
        if (one.document.identity, set(one.tactics)) != (
            other.document.identity,
            set(other.tactics),
        ):
            raise ArchfitError("the draws must be of one backend, and of the same shapes")
    results = dict(replay(draws, device))

    same = 0
    for key, times in results.items():
        if len({repr(draw.tactics[key]) for draw in draws}) == 1:
            same += 1
        else:
            print(key, *(f"{statistics.median(own) * 1e6:.2f}" for own in times), "us")
    totals = [
        [sum(times[draw][turn] for times in results.values()) for turn in range(REPEATS)]
        for draw in range(len(draws))
    ]
    for path, total in zip(paths, totals, strict=True):
        print(
            f"{path}: {statistics.median(total) * 1e6:.1f} us, repeats within {spread(total):.2%}"
        )
    apart = spread([statistics.median(total) for total in totals])
    noise = statistics.median(map(spread, totals))
    print(f"{same} of {len(results)} plans are the same in all draws, on {device}")
    verdict = "agree within" if apart <= noise else "differ by more than"
    print(f"the draws are {apart:.2%} apart: they {verdict} the noise of {noise:.2%}")
    return apart <= noise


def main(first: Path, others: Sequence[Path]) -> int:
    return 0 if compare([first, *others]) else 1


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("first", type=Path, metavar="draw")
    parser.add_argument("others", type=Path, nargs="+", metavar="draw")
    run_script(main, parser)
