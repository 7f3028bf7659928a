"""A model's decode step against the memory roofline."""

from collections.abc import Iterator

import attrs

from benchmarks.suite.context import CONFIGS, WORK, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.settings import kernels, settings
from core import ArchfitError
from core.cli.bench.decode import measure_decode

BARS = {
    "Qwen3.5-4B": {1: 0.75, 32: 0.72},
    "Qwen3.5-27B-NVFP4": {1: 0.65},
    "Llama-3.1-8B-AWQ": {1: 0.60},
    "Qwen3.5-35B-A3B": {1: 0.55},
}
"""By the model and the batch."""

_REPEATS = 3
_ONE_SEQUENCE = {"max_batch": 1, "max_step_tokens": 64}
"""The decode step is the default's, with one graph and less of prefill to compile and tune."""


def run(context: Context, name: str) -> Iterator[Figure]:
    bandwidth, config, bars = context.read_bandwidth, CONFIGS / name, BARS[name]
    loaded = context.load(config, **(_ONE_SEQUENCE if max(bars) == 1 else {}))
    for batch, bar in bars.items():
        work = attrs.evolve(WORK, requests=batch)
        measured = measure_decode(loaded, work, _REPEATS, bandwidth)
        if (rows := measured["decode_batch"]) != batch:
            raise ArchfitError(f"only {rows} of {batch} sequences were decoded at a time")
        yield Figure(
            name=f"decode, {name}, batch {batch}",
            configuration=settings(config, loaded, work),
            value=measured["roofline_share"],
            unit="share",
            bar=bar,
            higher_is_better=True,
            details={**measured, "read_bytes_per_s": bandwidth, **kernels(loaded)},
        )
