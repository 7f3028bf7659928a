"""Time a checkpoint's load beside transformers', with the page cache warm and cold.

python benchmarks/load_speed.py CHECKPOINT_FOLDER [ROUNDS]
"""

import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

import core
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.engine.loading import reading
from core.engine.network import Network
from core.ops.load import ReferenceLoad

REPEATS = 4

Side = Callable[[], Callable[[Path], object]]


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


def timer(side: Side, folder: Path) -> Callable[[], float]:
    load = side()
    torch.zeros(1, device="cuda").item()

    def seconds() -> float:
        gc.collect()
        torch.cuda.empty_cache()
        start = time.perf_counter()
        model = load(folder)
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        del model
        return elapsed

    return seconds


def measure_once(side: Side, folder: Path) -> dict[str, list[float]]:
    return {"warm, no kernels compiled": [timer(side, folder)()]}


def measure(side: Side, folder: Path) -> dict[str, list[float]]:
    seconds = timer(side, folder)
    warm = {"warm, first call": [seconds()], "warm": [seconds() for _ in range(REPEATS)]}
    gc.collect()  # mapped pages cannot be evicted
    files, cached = list(folder.glob("*.safetensors")), psutil.virtual_memory().cached
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    evicted = cached - psutil.virtual_memory().cached
    assert evicted > 0.95 * sum(file.stat().st_size for file in files), "the cache stayed warm"
    return warm | {"cold": [seconds()]}


def require_the_references_bits(folder: Path) -> str:
    """Which also warms the page cache."""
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


def in_a_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(folder: str, rounds: str = "3") -> None:
    print(in_a_new_process(require_the_references_bits, Path(folder)))
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for round_ in (measure_once, *[measure] * int(rounds)):
        for side in (archfit, transformers):
            measured = in_a_new_process(round_, side, Path(folder))
            print(side.__name__, {k: [round(t, 3) for t in v] for k, v in measured.items()})
            for case, times in measured.items():
                runs[case][side.__name__] += times
    for case, sides in runs.items():
        ours, theirs = map(statistics.median, sides.values())
        figures = ", ".join(
            f"{name} {statistics.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})"
            for name, times in sides.items()
        )
        print(f"{case}: {figures}: {theirs / ours:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:  # so that earlier runs change no figure
        os.environ.update(ARCHFIT_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        main(*sys.argv[1:])
