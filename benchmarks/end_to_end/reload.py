"""What is leaked by loading a model, using it and closing it, again and again."""

from collections.abc import Iterator
from pathlib import Path

import torch

import core
from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.resources import resource_usage, series
from benchmarks.common.settings import shape
from core.units import MiB

CYCLES = 10

_PROMPTS = [list(range(length)) for length in (1, 7, 40, 150)]
_LEAKS = {
    "tensors": (("tensor_bytes", "torch_bytes"), "MiB", MiB),
    "device memory": (("device_bytes",), "MiB", MiB),
    "pinned memory": (("pinned_bytes",), "MiB", MiB),
    "resident memory": (("resident_bytes",), "MiB", MiB),
    "threads": (("threads",), "threads", 1),
    "files": (("files",), "descriptors", 1),
}
"""For each leak: the fields of `ResourceUsage` that show it, a unit, and the unit's size."""


def run(context: Context) -> Iterator[Figure]:
    context.release()
    checkpoint = context.checkpoint(context.config())
    yield from cycle(checkpoint, context.where, context.size(CYCLES, quick=1))


def cycle(checkpoint: Path, where: torch.device, cycles: int) -> Iterator[Figure]:
    """An extra first cycle loads what a process keeps for good: modules, kernels and handles."""
    readings, outputs = [], []
    for _ in range(1 + cycles):
        outputs.append(_use(checkpoint, where))
        readings.append(resource_usage(where))
    if any(output != outputs[0] for output in outputs):
        raise core.ArchfitError("a later load of the checkpoint generated other tokens")

    for what, (fields, unit, size) in _LEAKS.items():
        details = series(readings, *fields)
        yield Figure(
            name=f"load and close: leaked {what}",
            configuration={"config": shape(checkpoint), "cycles": cycles},
            value=max(values[-1] - values[0] for values in details.values()) / size,
            unit=unit,
            higher_is_better=False,
            details=details,
        )


def _use(checkpoint: Path, where: torch.device) -> list[core.Completion]:
    with core.LLM(checkpoint, device=str(where)) as llm:
        greedy = llm.generate(_PROMPTS, 4)
        return greedy + llm.generate(_PROMPTS, 4, temperature=0.8, top_p=0.9, seed=0)
