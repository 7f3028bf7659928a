"""The most that the device can do: its read bandwidth, and its rate of matrix products."""

import contextlib
import math
import time
from collections.abc import Callable

import torch
from packaging.requirements import Requirement
from torch import Tensor

from core.device import Device
from core.discovery.toolchain import shortfalls
from core.units import GiB


def read_bandwidth(device: Device, at_most: int) -> tuple[float, str]:
    """Return the best read rate in bytes per second, far beyond any cache, and who achieved it."""
    on_gpu = device.is_gpu
    size, width = min(4 * GiB if on_gpu else GiB // 2, at_most), 4096
    data = torch.rand(size // (4 * width), width, dtype=torch.float32, device=device.torch_device)
    readers: dict[str, Callable[[], Tensor]] = {
        "torch.sum": lambda: data.sum(1),
        "torch.mv": lambda: data @ data[0],
    }
    # torch's reductions alone would understate the bandwidth, and so inflate a roofline share by
    # about 5%.
    if on_gpu and not any(shortfalls(Requirement("triton"), device)):
        from core.cli.bench.read_kernel import sum_rows

        readers["Triton kernel"] = lambda: sum_rows(data)
    seconds = _gpu_seconds if on_gpu else _cpu_seconds
    with torch.cuda.device(data.device) if on_gpu else contextlib.nullcontext():
        best, name = min((seconds(read), name) for name, read in readers.items() for _ in range(20))
    return data.nbytes / best, name


def matmul_rate(device: Device, dtype: torch.dtype) -> float:
    """FLOP/s on random data, over long enough for a GPU to settle at its power limit."""
    size, duration = (8192, 1.4) if device.is_gpu else (1024, 0.2)
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device.torch_device)

    def seconds_each(products: int) -> float:
        start = time.perf_counter()
        for _ in range(products):
            torch.mm(left, right.T, out=out)
        out[0, 0].item()  # waits for them
        return (time.perf_counter() - start) / products

    fastest = min(seconds_each(1) for _ in range(5))
    return 2 * size**3 / seconds_each(math.ceil(duration / fastest))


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
