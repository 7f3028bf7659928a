"""Timing bursts of calls as the engine runs them, apart from whatever else the caller does."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from core.cuda.capture import CAPTURE_LOCK, capture
from core.device import Device

Burst = Sequence[Callable[[], object]]
"""Calls to be made back to back, and timed together."""

Stopwatch = Callable[[], float]
"""Runs a burst, and gives the seconds per call."""

_HEAD_START_CYCLES = 200_000  # about 0.1 ms, in which the host queues the burst
_LONGEST_WITHOUT_REST = 1e-3


def is_capturing(device: Device) -> bool:
    if device.index is None:
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def on_tuning_stream(device: Device) -> Iterator[None]:
    """Run on the tuner's own stream, in inference mode and without autocast."""
    where = device.torch_device
    stream = torch.cuda.stream(_own_stream(where)) if device.is_gpu else contextlib.nullcontext()
    with stream, torch.inference_mode(), torch.autocast(where.type, enabled=False):
        yield


@contextlib.contextmanager
def alone(device: Device) -> Iterator[None]:
    """Like `on_tuning_stream`, but drain the device and torch's cache before and after."""
    with CAPTURE_LOCK, on_tuning_stream(device):
        _drain(device)
        yield
        _drain(device)


def stopwatches(bursts: Sequence[Burst], device: Device, capturable: bool) -> list[Stopwatch]:
    """Make a stopwatch for each burst. Use it within `alone`, after each call has run once."""
    pool = torch.cuda.graph_pool_handle() if device.is_gpu and capturable else None
    clock = _gpu_seconds if device.is_gpu else _cpu_seconds

    def stopwatch(burst: Burst) -> Stopwatch:
        def run() -> None:
            for call in burst:
                call()

        replay = run if pool is None else _captured(run, pool)
        # The closure keeps `burst` alive, and with it the tensors that the graph points to.
        return lambda: clock(replay) / len(burst)

    return list(map(stopwatch, bursts))


def _captured(run: Callable[[], None], pool: Any) -> Callable[[], None]:
    with capture(pool) as graph:
        run()
    graph.replay()  # The first replay uploads the graph.
    return graph.replay


def _cpu_seconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _gpu_seconds(run: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    run()
    end.record()
    end.synchronize()
    seconds = float(start.elapsed_time(end)) / 1e3
    if seconds > _LONGEST_WITHOUT_REST:  # Rest, or the GPU reaches its power limit and slows down.
        time.sleep(seconds)
    return seconds


def _drain(device: Device) -> None:
    if device.is_gpu:
        torch.cuda.synchronize(device.torch_device)
        torch.cuda.empty_cache()


@functools.cache
def _own_stream(where: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(where)
