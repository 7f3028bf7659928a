"""A queue of requests through the 4B shape, against the roofline of prefill and decode."""

from collections.abc import Iterator

from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import kernels, settings
from core.cli.bench.serving import measure_serving

_REPEATS = 3


def run(context: Context) -> Iterator[Figure]:
    config, work = context.config(), context.workload
    bandwidth, rate, loaded = context.read_bandwidth, context.matmul_rate, context.load(config)
    measured = measure_serving(loaded, work, _REPEATS, bandwidth, rate)
    ceilings = {"read_bytes_per_s": bandwidth, "matmul_flops_per_s": rate}
    yield Figure(
        name=f"serving, {config.name}, {measured['concurrency']} at a time",
        configuration=settings(config, loaded, work),
        value=measured["roofline_share"],
        unit="share",
        higher_is_better=True,
        details={**measured, **ceilings, **kernels(loaded)},
    )
