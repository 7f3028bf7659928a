"""The time of a decoded token, against the memory roofline."""

import statistics

from core.cli.bench.loaded import Loaded
from core.cli.bench.roofline import step_bytes
from core.cli.bench.timeline import Timeline, medians
from core.cli.bench.workload import Workload
from core.errors import ArchfitError


def measure_decode(
    loaded: Loaded, work: Workload, repeats: int, bandwidth: float
) -> dict[str, float]:
    """Each figure is the median over `repeats` runs, after one run that compiles."""
    loaded.require_finite_logits(work.sequences(loaded.model)[0].tokens)
    _, *runs = (time_decode(loaded, work) for _ in range(repeats + 1))
    figures = medians(runs)
    roofline = figures["bytes_per_step"] / bandwidth
    return figures | {"roofline_share": roofline / figures["time_per_token_s"]}


def time_decode(loaded: Loaded, work: Workload) -> dict[str, float]:
    """The figures of one run."""
    run, plain = Timeline.of_run(loaded, work.sequences(loaded.model)), loaded.plain_model
    if not run.decodes:
        raise ArchfitError("every step had a prompt in it: give more --output-tokens")

    # Sequences join and leave in turn. Decode is judged on the steps with the most of them.
    rows = max(len(step.contexts) for step in run.decodes)
    full = [step for step in run.decodes if len(step.contexts) == rows]
    rate = sum(step.tokens for step in full) / sum(step.seconds for step in full)
    return {
        "decode_batch": rows,
        "decode_steps": len(full),
        "time_to_first_token_s": statistics.median(run.first_tokens_s),
        "time_per_token_s": rows / rate,
        "decode_tokens_per_s": rate,
        "output_tokens_per_s": run.generated_tokens / run.seconds,
        "bytes_per_step": statistics.mean(step_bytes(plain, step.contexts) for step in full),
        **run.draft_figures(full),
    }
