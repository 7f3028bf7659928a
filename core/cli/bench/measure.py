"""Measuring a config's shape with random weights, against the memory roofline."""

import random
import statistics
import sys
import time
from typing import Any

import torch

from core.checkpoint.random import random_weights
from core.cli.bench.roofline import read_bandwidth, step_bytes
from core.engine.engine import Engine
from core.engine.pool import Sequence
from core.engine.sampling import Sampling
from core.engine.scheduler import Step
from core.errors import ArchfitError, require_count
from core.model.layers import Model
from core.selection.selection import Selection

FORMAT_VERSION = 1


def measure(
    selection: Selection, batch: int, input_tokens: int, output_tokens: int, repeats: int
) -> dict[str, Any]:
    """Each figure is the median over `repeats` runs, after one run that compiles.

    The traffic of offloaded experts is that of the last run.
    """
    model, device = selection.model, selection.device.torch_device
    if model is None:
        raise ArchfitError("a benchmark needs a model")
    require_count("batch", batch)
    require_count("input_tokens", input_tokens)
    require_count("output_tokens", output_tokens, least=2)
    require_count("repeats", repeats)
    if (length := input_tokens + output_tokens) > model.max_context:
        raise ArchfitError(
            f"{length} tokens in and out are past the context of {model.max_context}"
        )

    bandwidth, reader = read_bandwidth(selection.device, selection.memory.available_bytes // 4)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    engine = Engine(selection, model, random_weights(device))
    try:
        ids = random.Random(0)
        prompts = [ids.choices(range(model.vocabulary), k=input_tokens) for _ in range(batch)]
        runs = []
        for _ in range(repeats + 1):
            selection.pools.restart_count()
            runs.append(_run(engine, model, prompts, length))
        del runs[0]
        traffic = selection.traffic()
        peak = peak_memory(device)
    finally:
        engine.close()
    figures = {key: statistics.median_low(run[key] for run in runs) for key in runs[0]}
    roofline = figures["bytes_per_step"] / bandwidth
    return {
        "format_version": FORMAT_VERSION,
        "batch": batch,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        **figures,
        "read_bytes_per_s": bandwidth,
        "read_by": reader,
        "roofline_share": roofline / figures["time_per_token_s"],
        "peak_bytes": peak,
        "offload": traffic and traffic._asdict() | {"hit_rate": traffic.hit_rate},
        "plan": selection.to_dict(),
    }


def _run(engine: Engine, model: Model, prompts: list[list[int]], length: int) -> dict[str, float]:
    """Wall-clock times, so the scheduler, the sampler and every copy are in them."""
    sequences = [Sequence(list(prompt), length) for prompt in prompts]
    first_tokens: dict[Sequence, float] = {}
    decodes: list[tuple[Step, float]] = []
    start = before = time.perf_counter()
    for step in engine.generate(sequences, Sampling()):
        now = time.perf_counter()
        if step.is_decode and all(sequence in first_tokens for sequence in step.sequences):
            decodes.append((step, now - before))
        for index in step.due:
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
        "output_tokens_per_s": len(prompts) * (length - len(prompts[0])) / (before - start),
        "bytes_per_step": statistics.mean(
            step_bytes(model, [span.start + 1 for span in step.spans]) for step, _ in full
        ),
    }


def peak_memory(device: torch.device) -> int:
    """On a GPU, all that the driver counts as used, at torch's peak. On a CPU, the peak RSS."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        outside_torch = total - free - torch.cuda.memory_reserved(device)
        return outside_torch + torch.cuda.max_memory_reserved(device)
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
