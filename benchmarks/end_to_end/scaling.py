"""Ten times the queue, and ten times the context.

A figure is the factor by which the time grew, over the factor by which the roofline's did. Above 1,
something other than the work itself got slower.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import settings
from benchmarks.common.timing import (
    take_turns,
)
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
    config, queue = context.config(), context.size(QUEUE, quick=1)
    ceilings, loaded = (context.read_bandwidth, context.matmul_rate), context.load(config)
    short, long = (attrs.evolve(context.workload, requests=count) for count in (queue, 10 * queue))
    measured = _median_rounds(lambda work: measure_serving(loaded, work, 1, *ceilings), short, long)
    return _figure("10x the queue", settings(config, loaded, short), *measured)


def _longer_context(context: Context, batch: int) -> Figure:
    short = attrs.evolve(context.workload, requests=batch)
    long = attrs.evolve(short, input_tokens=10 * short.input_tokens)
    bandwidth, config = context.read_bandwidth, context.config()
    loaded = context.load(config, max_batch=max(BATCHES), max_context=long.length)
    measured = _median_rounds(lambda work: measure_decode(loaded, work, 1, bandwidth), short, long)
    return _figure(f"10x the context, batch {batch}", settings(config, loaded, short), *measured)


def _median_rounds(measure: Callable[[Workload], Measured], *works: Workload) -> list[Measured]:
    """The workloads take turns, and each gives the round with its median share of the roofline."""
    rounds = take_turns([functools.partial(measure, work) for work in works], _ROUNDS)
    share = operator.itemgetter("roofline_share")
    return [sorted(own, key=share)[_ROUNDS // 2] for own in rounds]


def _figure(name: str, configuration: dict[str, Any], base: Measured, tenfold: Measured) -> Figure:
    return Figure(
        name=f"unexplained slowdown at {name}",
        configuration=configuration,
        value=base["roofline_share"] / tenfold["roofline_share"],
        unit="x",
        higher_is_better=False,
        details={"base": base, "tenfold": tenfold},
    )
