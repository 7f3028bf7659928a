"""Time a checkpoint's load beside transformers', with the page cache warm and cold.

python -m benchmarks.end_to_end.load_time CHECKPOINT [--rounds N] [--only-first]

A folder with only a config stands for a temporary checkpoint of its shape, with random values.
"""

import contextlib
import gc
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import psutil
import torch

import core
from benchmarks.common import random_checkpoint
from benchmarks.common.processes import empty_caches, in_a_new_process, new_process
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import wall_clock
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.cuda.background import compiling_in_background
from core.engine.loading import reading
from core.engine.network import Network
from core.ops.load import ReferenceLoad
from core.units import MiB

REPEATS = 4

Library = Callable[[], Callable[[Path], object]]
"""Imports a library, and returns its function that loads a checkpoint."""


def select(folder: Path, **keywords: Any) -> core.Selection:
    """With the least caches that a network can have, since it allocates them as it is built."""
    return core.select_backends(folder, device="cuda", max_batch=1, max_context=16, **keywords)


def build(selection: core.Selection) -> Network:
    """Load as an engine does, and wait for the kernels that its layers make as they are built."""
    model = selection.model
    assert model is not None
    with reading(selection, model) as read, torch.inference_mode(), compiling_in_background():
        return Network(selection, model, read)


def archfit() -> Callable[[Path], object]:
    return lambda folder: build(select(folder, dtype="bfloat16"))


def transformers() -> Callable[[Path], object]:
    from transformers import AutoModelForCausalLM as Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    return lambda folder: Model.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")


LIBRARIES = (archfit, transformers)


def start(library: Library) -> None:
    """Do what is not timed: import the library, and start CUDA."""
    library()
    torch.zeros(1, device="cuda").item()


def timer(library: Library, folder: Path) -> Callable[[], float]:
    start(library)
    load = library()

    def seconds() -> float:
        gc.collect()
        torch.cuda.empty_cache()
        with wall_clock(torch.device("cuda")) as elapsed:
            model = load(folder)
        del model  # Freeing it is not part of the time.
        return elapsed.seconds

    return seconds


def measure_first(library: Library, folder: Path) -> dict[str, list[float]]:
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
    """They must have the same bits as the reference loader's."""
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


@contextlib.contextmanager
def starting(library: Library) -> Iterator[tuple[Executor, Future[None]]]:
    """A new process with empty caches of its own, and the end of its start."""
    with empty_caches(), new_process() as process:
        yield process, process.submit(start, library)


@contextlib.contextmanager
def in_page_cache(folder: Path) -> Iterator[Path]:
    """The checkpoint, or a random one if the folder has no weights."""
    with tempfile.TemporaryDirectory() as scratch:
        if not any(folder.glob("*.safetensors")):
            folder = random_checkpoint.write(folder, Path(scratch))
        else:
            for file in folder.glob("*.safetensors"):
                with file.open("rb") as opened:
                    while opened.read(16 * MiB):
                        pass
        yield folder


def main(folder: Path, rounds: int, only_first: bool) -> None:
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(library: Library, measured: dict[str, list[float]]) -> None:
        rounded = {case: [round(t, 3) for t in times] for case, times in measured.items()}
        print(library.__name__, rounded, flush=True)
        for case, times in measured.items():
            runs[case][library.__name__] += times

    turns = LIBRARIES * rounds
    with contextlib.ExitStack() as stack:
        # Starts take longer than loads, so all are made at once, and end before any load begins.
        processes, starts = zip(*(stack.enter_context(starting(x)) for x in turns), strict=True)
        folder = stack.enter_context(in_page_cache(folder))
        for started in starts:
            started.result()
        for library, process in zip(turns, processes, strict=True):
            record(library, process.submit(measure_first, library, folder).result())
            process.shutdown()
        if not only_first:
            stack.enter_context(empty_caches())
            print(in_a_new_process(check_loaded_tensors, folder))
            in_a_new_process(measure_first, archfit, folder)  # This fills the caches.
            for library in turns:
                record(library, in_a_new_process(measure, library, folder))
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
    parser.add_argument("--only-first", action="store_true", help="only a machine's first load")
    run_script(main, parser)
