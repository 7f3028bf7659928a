"""The time to serve a queue of requests, against the roofline of their prefill and decode."""

import statistics
from typing import Any

import attrs

from core.cli.bench.loaded import Loaded
from core.cli.bench.roofline import decode_bytes, prefill_flops
from core.cli.bench.timeline import Timeline, medians
from core.cli.bench.workload import Workload


def measure_serving(
    loaded: Loaded, work: Workload, repeats: int, bandwidth: float, matmul_rate: float
) -> dict[str, Any]:
    """The median of `repeats` runs, after a short one that compiles."""
    model, concurrency = loaded.plain_model, min(work.requests, loaded.selection.memory.max_batch)
    warm_up = attrs.evolve(work, requests=min(work.requests, 2 * concurrency))
    loaded.require_finite_logits(warm_up.sequences(model)[0].tokens)
    Timeline.of_run(loaded, warm_up.sequences(model))
    runs = [Timeline.of_run(loaded, work.sequences(model)) for _ in range(repeats)]
    seconds = statistics.median(run.seconds for run in runs)
    flops, moved = prefill_flops(model, work), decode_bytes(model, work, concurrency)
    roofline = flops / matmul_rate + moved / bandwidth
    return {
        "concurrency": concurrency,
        "runs_s": [run.seconds for run in runs],
        "time_s": seconds,
        "requests_per_s": work.requests / seconds,
        "output_tokens_per_s": work.requests * work.output_tokens / seconds,
        "total_tokens_per_s": work.requests * work.length / seconds,
        "prefill_flops": flops,
        "decode_bytes": moved,
        "roofline_s": roofline,
        "roofline_share": roofline / seconds,
        **medians(run.draft_figures(run.decodes) for run in runs),
    }
