"""A queue of requests through the 4B shape, against the roofline of prefill and decode."""

from collections.abc import Iterator

from benchmarks.suite.context import QWEN_4B, WORK, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.settings import kernels, settings
from core.cli.bench.serving import measure_serving

_REPEATS = 3


def run(context: Context) -> Iterator[Figure]:
    bandwidth, rate, loaded = context.read_bandwidth, context.matmul_rate, context.load(QWEN_4B)
    measured = measure_serving(loaded, WORK, _REPEATS, bandwidth, rate)
    ceilings = {"read_bytes_per_s": bandwidth, "matmul_flops_per_s": rate}
    yield Figure(
        name=f"serving, {QWEN_4B.name}, {measured['concurrency']} at a time",
        configuration=settings(QWEN_4B, loaded, WORK),
        value=measured["roofline_share"],
        unit="share",
        bar=0.70,
        higher_is_better=True,
        details={**measured, **ceilings, **kernels(loaded)},
    )
