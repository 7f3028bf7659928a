"""Ten times the queue, and ten times the context.

A figure is the factor by which the time grew, over the factor by which the roofline's did. Above 1,
something other than the work itself got slower.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from benchmarks.suite.context import QWEN_4B, WORK, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.settings import settings
from core.cli.bench.decode import measure_decode
from core.cli.bench.serving import measure_serving
from core.cli.bench.workload import Workload

QUEUE, BATCHES = 32, (1, 8)

_ROUNDS = 3

Measured = dict[str, Any]


def run(context: Context) -> Iterator[Figure]:
    yield _longer_queue(context)
    for batch in BATCHES:
        yield _longer_context(context, batch)


def _longer_queue(context: Context) -> Figure:
    ceilings, loaded = (context.read_bandwidth, context.matmul_rate), context.load(QWEN_4B)
    short, long = (attrs.evolve(WORK, requests=count) for count in (QUEUE, 10 * QUEUE))
    sides = _in_turns(lambda work: measure_serving(loaded, work, 1, *ceilings), short, long)
    return _figure("10x the queue", settings(QWEN_4B, loaded, short), *sides)


def _longer_context(context: Context, batch: int) -> Figure:
    short = attrs.evolve(WORK, requests=batch)
    long = attrs.evolve(short, input_tokens=10 * short.input_tokens)
    bandwidth = context.read_bandwidth
    loaded = context.load(QWEN_4B, max_batch=max(BATCHES), max_context=long.length)
    sides = _in_turns(lambda work: measure_decode(loaded, work, 1, bandwidth), short, long)
    return _figure(f"10x the context, batch {batch}", settings(QWEN_4B, loaded, short), *sides)


def _in_turns(measure: Callable[[Workload], Measured], *works: Workload) -> list[Measured]:
    """The median round of each."""
    rounds = [list(map(measure, works)) for _ in range(_ROUNDS)]
    share = operator.itemgetter("roofline_share")
    return [sorted(side, key=share)[_ROUNDS // 2] for side in zip(*rounds, strict=True)]


def _figure(name: str, configuration: dict[str, Any], base: Measured, tenfold: Measured) -> Figure:
    return Figure(
        name=f"unexplained slowdown at {name}",
        configuration=configuration,
        value=base["roofline_share"] / tenfold["roofline_share"],
        unit="x",
        bar=1.0,
        higher_is_better=False,
        details={"base": base, "tenfold": tenfold},
    )
