"""Capturing a CUDA graph, and keeping other threads from breaking it."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

import torch

CAPTURE_LOCK = threading.RLock()
"""Held while capturing, and for what would break a capture, such as waiting for the device."""


@contextlib.contextmanager
def capture(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Of the current stream, into a memory pool. Hold the lock.

    The garbage collector rests meanwhile: destroying someone's dead graph would spoil this one.
    """
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        yield graph


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """One that nobody else has, and that lasts for good. torch hands out its own few in turn."""
    from core.cuda import driver

    return torch.cuda.ExternalStream(driver.create_stream(device.index), device)
