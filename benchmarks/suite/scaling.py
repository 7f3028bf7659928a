"""Ten times the queue, and ten times the context.

A figure is the factor by which the time grew, over the factor by which the roofline's did. Above 1,
something other than the work itself got slower.
"""

from collections.abc import Iterator
from typing import Any

import attrs

from benchmarks.suite.context import QWEN_4B, WORK, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.settings import settings
from core.cli.bench.decode import measure_decode
from core.cli.bench.serving import measure_serving

QUEUE, BATCHES = 32, (1, 8)

_REPEATS = 3


def run(context: Context) -> Iterator[Figure]:
    yield _longer_queue(context)
    for batch in BATCHES:
        yield _longer_context(context, batch)


def _longer_queue(context: Context) -> Figure:
    ceilings, loaded = (context.read_bandwidth, context.matmul_rate), context.load(QWEN_4B)
    short, long = (attrs.evolve(WORK, requests=count) for count in (QUEUE, 10 * QUEUE))
    tenfold = measure_serving(loaded, long, 1, *ceilings)  # first, so that both find the card hot
    base = measure_serving(loaded, short, _REPEATS, *ceilings)
    return _figure("10x the queue", settings(QWEN_4B, loaded, short), base, tenfold)


def _longer_context(context: Context, batch: int) -> Figure:
    short = attrs.evolve(WORK, requests=batch)
    long = attrs.evolve(short, input_tokens=10 * short.input_tokens)
    loaded = context.load(QWEN_4B, max_batch=max(BATCHES), max_context=long.length)
    base, tenfold = (
        measure_decode(loaded, work, _REPEATS, context.read_bandwidth) for work in (short, long)
    )
    name = f"10x the context, batch {batch}"
    return _figure(name, settings(QWEN_4B, loaded, short), base, tenfold)


def _figure(
    name: str, configuration: dict[str, Any], base: dict[str, Any], tenfold: dict[str, Any]
) -> Figure:
    return Figure(
        name=f"unexplained slowdown at {name}",
        configuration=configuration,
        value=base["roofline_share"] / tenfold["roofline_share"],
        unit="x",
        bar=1.0,
        higher_is_better=False,
        details={"base": base, "tenfold": tenfold},
    )
