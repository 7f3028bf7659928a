"""The time of a decode step, against the memory roofline."""

import statistics
import time

from core.cli.bench.loaded import Loaded
from core.cli.bench.roofline import step_bytes
from core.cli.bench.workload import Workload
from core.engine.scheduler import Step
from core.engine.sequence import Sequence


def measure_decode(
    loaded: Loaded, work: Workload, repeats: int, bandwidth: float
) -> dict[str, float]:
    """Each figure is the median over `repeats` runs, after one run that compiles."""
    loaded.require_finite_logits(work.sequences(loaded.model)[0].tokens)
    _, *runs = (_run(loaded, work) for _ in range(repeats + 1))
    figures = {key: statistics.median_low(run[key] for run in runs) for key in runs[0]}
    roofline = figures["bytes_per_step"] / bandwidth
    return figures | {"roofline_share": roofline / figures["time_per_token_s"]}


def _run(loaded: Loaded, work: Workload) -> dict[str, float]:
    """Time one run by the wall clock, which includes the scheduler, the sampler and every copy."""
    sequences = work.sequences(loaded.model)
    loaded.selection.pools.restart_count()
    first_tokens: dict[Sequence, float] = {}
    decodes: list[tuple[Step, float]] = []
    start = before = time.perf_counter()
    for step in loaded.engine.generate(sequences):
        now = time.perf_counter()
        if step.is_decode and all(sequence in first_tokens for sequence in step.sequences):
            decodes.append((step, now - before))
        for index in step.sample_indices:
            first_tokens.setdefault(step.sequences[index], now - start)
        before = now

    # Sequences join and leave in turn. Decode is judged on the steps with the most of them.
    rows = max(len(step.spans) for step, _ in decodes)
    full = [(step, seconds) for step, seconds in decodes if len(step.spans) == rows]
    per_token = statistics.mean(seconds for _, seconds in full)
    return {
        "decode_batch": rows,
        "decode_steps": len(full),
        "time_to_first_token_s": statistics.median(first_tokens.values()),
        "time_per_token_s": per_token,
        "decode_tokens_per_s": rows / per_token,
        "output_tokens_per_s": work.requests * work.output_tokens / (before - start),
        "bytes_per_step": statistics.mean(
            step_bytes(loaded.model, [span.start + 1 for span in step.spans]) for step, _ in full
        ),
    }
