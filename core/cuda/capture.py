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
    """Capture the current stream into a memory pool. The caller must hold `CAPTURE_LOCK`.

    The garbage collector is off meanwhile, since destroying another graph would break the capture.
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
    """Create a private stream that is never destroyed. torch's own come from a shared pool."""
    from core.cuda import driver

    return torch.cuda.ExternalStream(driver.create_stream(device.index), device)
