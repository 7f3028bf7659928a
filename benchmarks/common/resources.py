"""The memory, threads and files that this process uses, and the kernels that it compiles."""

import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
from triton import knobs

from core.cuda import driver
from core.cuda.pinned import Pinned
from core.tuning.tuner import Tuner

_THREAD_EXIT_SECONDS = 0.1
"""`Thread.join` returns a moment before the system stops counting the thread."""


class ResourceUsage(NamedTuple):
    tensor_bytes: int
    torch_bytes: int
    """Tensors, and the blocks that torch has cached."""

    device_bytes: int
    """All that the driver counts as used, so other programs on the card add to it."""

    pinned_bytes: int
    resident_bytes: int
    threads: int
    files: int


def resource_usage(where: torch.device) -> ResourceUsage:
    """It collects no garbage, as a server would not. On a CPU the device's figures are 0."""
    pinned = sum(held.bytes.nbytes for held in gc.get_objects() if type(held) is Pinned)
    tensors = cached = used = 0
    if where.type == "cuda":
        torch.cuda.synchronize(where)
        tensors, cached = torch.cuda.memory_allocated(where), torch.cuda.memory_reserved(where)
        free, total = torch.cuda.mem_get_info(where)
        used = total - free
        pinned += torch.cuda.host_memory_stats()["allocated_bytes.current"]
    time.sleep(_THREAD_EXIT_SECONDS)
    process = psutil.Process()
    resident, threads, files = process.memory_info().rss, process.num_threads(), process.num_fds()
    return ResourceUsage(tensors, cached, used, pinned, resident, threads, files)


def series(readings: list[ResourceUsage], *fields: str) -> dict[str, list[int]]:
    return {field: [getattr(reading, field) for reading in readings] for field in fields}


@contextlib.contextmanager
def first_uses() -> Iterator[list[str]]:
    """Names each shape that is tuned meanwhile, and each kernel that is new to this process.

    That counts a kernel from a cache on disk too, which another machine would have compiled.
    """
    names: list[str] = []
    load, tune = driver.load, Tuner.tune

    def on_triton_load(module: object, function: object, name: str, *_: object) -> None:
        names.append(f"Triton: {name}")

    def loading(cubin: bytes, name: str, *device: int) -> driver.Function:
        misses = load.cache_info().misses
        function = load(cubin, name, *device)
        if load.cache_info().misses > misses:
            names.append(f"NVRTC: {name}")
        return function

    def tuning(tuner: Tuner, key: Any) -> Any:
        names.append(f"tuning: {key}")
        return tune(tuner, key)

    knobs.runtime.kernel_load_start_hook.add(on_triton_load)
    try:
        with mock.patch.object(driver, "load", loading), mock.patch.object(Tuner, "tune", tuning):
            yield names
    finally:
        knobs.runtime.kernel_load_start_hook.remove(on_triton_load)
