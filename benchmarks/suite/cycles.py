"""Loading a model, using it and closing it, again and again, which must leave nothing behind."""

from collections.abc import Iterator
from pathlib import Path

import torch

import core
from benchmarks.suite.context import QWEN_4B, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.gauges import holdings, series
from benchmarks.suite.settings import shape
from core.units import MiB

CYCLES = 10

_PROMPTS = [list(range(length)) for length in (1, 7, 40, 150)]
_LEAKS = {  # the gauges, their unit with its size, and the bar
    "tensors": (("tensor_bytes", "torch_bytes"), "MiB", MiB, 0),
    "device memory": (("device_bytes",), "MiB", MiB, 2),  # the driver's unit
    "pinned memory": (("pinned_bytes",), "MiB", MiB, 1),  # torch caches a block per copy in flight
    "resident memory": (("resident_bytes",), "MiB", MiB, 32),  # malloc keeps some of what is freed
    "threads": (("threads",), "threads", 1, 0),
    "files": (("files",), "descriptors", 1, 0),
}


def run(context: Context) -> Iterator[Figure]:
    context.release()
    yield from cycle(context.checkpoint(QWEN_4B), context.where, CYCLES)


def cycle(checkpoint: Path, where: torch.device, cycles: int) -> Iterator[Figure]:
    """After one more, which leaves what a process keeps for good: modules, kernels and handles."""
    readings, outputs = [], []
    for _ in range(1 + cycles):
        outputs.append(_use(checkpoint, where))
        readings.append(holdings(where))
    if any(output != outputs[0] for output in outputs):
        raise core.ArchfitError("a later load of the checkpoint generated other tokens")

    for what, (fields, unit, size, bar) in _LEAKS.items():
        details = series(readings, *fields)
        yield Figure(
            name=f"load and close: leaked {what}",
            configuration={"config": shape(checkpoint), "cycles": cycles},
            value=max(values[-1] - values[0] for values in details.values()) / size,
            unit=unit,
            bar=bar,
            higher_is_better=False,
            details=details,
        )


def _use(checkpoint: Path, where: torch.device) -> list[core.Completion]:
    with core.LLM(checkpoint, device=str(where)) as llm:
        greedy = llm.generate(_PROMPTS, 4)
        return greedy + llm.generate(_PROMPTS, 4, temperature=0.8, top_p=0.9, seed=0)
