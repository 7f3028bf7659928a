"""The least time that a decode step can take: its bytes over the device's read bandwidth."""

import contextlib
import time
from collections.abc import Callable

import torch
from packaging.requirements import Requirement
from torch import Tensor

from core.device import Device
from core.model.layers import Model, MoeBlock
from core.selection.toolchain import shortfalls
from core.units import GiB


def step_bytes(model: Model, contexts: list[int]) -> float:
    """What a decode step must move: weights and KV once, recurrent state in and out."""
    weights: float = sum(parameter.nbytes for parameter in model.parameters)
    if model.embedding not in model.head.parameters:
        weights -= model.embedding.nbytes * (1 - len(contexts) / model.vocabulary)
    for block in model.blocks:
        if isinstance(block, MoeBlock):  # the experts that uniform routing is expected to miss
            request = block.experts.request
            idle = (1 - request.top_k / request.experts) ** len(contexts)
            weights -= idle * sum(bank.nbytes for bank in block.experts.parameters)
    kv = sum(contexts) * model.page_bytes / model.page_size
    return weights + kv + 2 * len(contexts) * model.slot_bytes


def read_bandwidth(device: Device, at_most: int) -> tuple[float, str]:
    """Bytes per second, and the name of the fastest reader of far more than any cache holds."""
    on_gpu = device.is_gpu
    size, width = min(4 * GiB if on_gpu else GiB // 2, at_most), 4096
    data = torch.rand(size // (4 * width), width, dtype=torch.float32, device=device.torch_device)
    readers: dict[str, Callable[[], Tensor]] = {
        "torch.sum": lambda: data.sum(1),
        "torch.mv": lambda: data @ data[0],
    }
    # Alone, torch's reductions would flatter a share by some 5%.
    if on_gpu and not any(shortfalls(Requirement("triton"), device)):
        from core.cli.bench.read_kernel import sum_rows

        readers["Triton kernel"] = lambda: sum_rows(data)
    seconds = _gpu_seconds if on_gpu else _cpu_seconds
    with torch.cuda.device(data.device) if on_gpu else contextlib.nullcontext():
        best, name = min((seconds(read), name) for name, read in readers.items() for _ in range(20))
    return data.nbytes / best, name


def _cpu_seconds(read: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    read()
    return time.perf_counter() - start


def _gpu_seconds(read: Callable[[], Tensor]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    read()  # keeps the GPU busy while the timed pass is launched
    start.record()
    read()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
