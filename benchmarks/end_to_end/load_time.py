"""Time a checkpoint's load beside transformers', with the page cache warm and cold.

python -m benchmarks.end_to_end.load_time CHECKPOINT [--rounds N]
"""

import gc
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

import core
from benchmarks.common.processes import empty_caches, in_a_new_process
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import (
    wall_clock,
)
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.engine.loading import reading
from core.engine.network import Network
from core.ops.load import ReferenceLoad

REPEATS = 4

Library = Callable[[], Callable[[Path], object]]
"""Imports a library, and returns its function that loads a checkpoint."""


def select(folder: Path, **keywords: Any) -> core.Selection:
    """With the least caches that a network can have, since it allocates them as it is built."""
    return core.select_backends(folder, device="cuda", max_batch=1, max_context=16, **keywords)


def build(selection: core.Selection) -> Network:
    assert selection.model is not None
    with reading(selection, selection.model) as read, torch.inference_mode():
        return Network(selection, selection.model, read)


def archfit() -> Callable[[Path], object]:
    return lambda folder: build(select(folder, dtype="bfloat16"))


def transformers() -> Callable[[Path], object]:
    from transformers import AutoModelForCausalLM as Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    return lambda folder: Model.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")


def timer(library: Library, folder: Path) -> Callable[[], float]:
    load = library()
    torch.zeros(1, device="cuda").item()

    def seconds() -> float:
        gc.collect()
        torch.cuda.empty_cache()
        with wall_clock(torch.device("cuda")) as elapsed:
            model = load(folder)
        del model  # Freeing it is not part of the time.
        return elapsed.seconds

    return seconds


def measure_once(library: Library, folder: Path) -> dict[str, list[float]]:
    return {"warm, no kernels compiled": [timer(library, folder)()]}


def measure(library: Library, folder: Path) -> dict[str, list[float]]:
    seconds = timer(library, folder)
    warm = {"warm, first call": [seconds()], "warm": [seconds() for _ in range(REPEATS)]}
    gc.collect()  # mapped pages cannot be evicted
    files, cached = list(folder.glob("*.safetensors")), psutil.virtual_memory().cached
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    evicted = cached - psutil.virtual_memory().cached
    if evicted <= 0.95 * sum(file.stat().st_size for file in files):
        raise core.ArchfitError("the checkpoint could not be evicted from the page cache")
    return warm | {"cold": [seconds()]}


def check_loaded_tensors(folder: Path) -> str:
    """They must have the same bits as the reference loader's. This also warms the page cache."""
    selection = select(folder, dtype="bfloat16")
    model, device = selection.model, selection.device.torch_device
    assert model is not None
    reference = Reader(CheckpointTensors(model.repository), ReferenceLoad(), device)
    with reading(selection, model) as read:
        for parameter in model.parameters:
            ours, theirs = (each(parameter).view(torch.uint8) for each in (read, reference))
            assert torch.equal(ours, theirs)
    loader = selection.choices[core.ops.LoadRequest(dtype=model.dtype)].winner.name
    return f"{selection.device}, {loader}, {selection.memory.weight_bytes / 1e9:.2f} GB"


def main(folder: Path, rounds: int) -> None:
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with empty_caches():
        print(in_a_new_process(check_loaded_tensors, folder))
        for round_ in (measure_once, *[measure] * rounds):
            for library in (archfit, transformers):
                measured, name = in_a_new_process(round_, library, folder), library.__name__
                print(name, {k: [round(t, 3) for t in v] for k, v in measured.items()})
                for case, times in measured.items():
                    runs[case][name] += times
    for case, libraries in runs.items():
        ours, theirs = map(statistics.median, libraries.values())
        figures = ", ".join(
            f"{name} {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})"
            for name, times in libraries.items()
        )
        print(f"{case}: {figures}: {theirs / ours:.2f}x")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    run_script(main, parser)
