"""A model's decode step against the memory roofline."""

from collections.abc import Iterator

import attrs

from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.settings import kernels, settings
from core import ArchfitError
from core.cli.bench.decode import measure_decode

_BATCHES = {"Qwen3.5-4B": (1, 32)}
"""Other models run only at batch 1."""

_REPEATS = 3
_ONE_SEQUENCE = {"max_batch": 1, "max_step_tokens": 64}
"""These leave the decode step as it is by default, with less to capture, compile and tune."""


def run(context: Context, name: str) -> Iterator[Figure]:
    bandwidth, config = context.read_bandwidth, context.config(name)
    batches = _BATCHES.get(name, (1,))
    loaded = context.load(config, **(_ONE_SEQUENCE if max(batches) == 1 else {}))
    for batch in batches:
        work = attrs.evolve(context.workload, requests=batch)
        measured = measure_decode(loaded, work, _REPEATS, bandwidth)
        if (rows := measured["decode_batch"]) != batch:
            raise ArchfitError(f"only {rows} of {batch} sequences were decoded at a time")
        yield Figure(
            name=f"decode, {config.name}, batch {batch}",
            configuration=settings(config, loaded, work),
            value=measured["roofline_share"],
            unit="share",
            higher_is_better=True,
            details={**measured, "read_bytes_per_s": bandwidth, **kernels(loaded)},
        )
