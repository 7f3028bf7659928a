"""Capturing one piece of work at several sizes."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from core.cuda.capture import CAPTURE_LOCK, capture

T = TypeVar("T")

Capture = Callable[[], AbstractContextManager[torch.cuda.CUDAGraph]]


def record_sizes(
    sizes: Sequence[int],
    rehearse: Callable[[int], object],
    record: Callable[[int, Capture], T],
    device: torch.device,
) -> dict[int, T]:
    """Every size is rehearsed eagerly, which compiles and tunes, and then recorded.

    All graphs share one pool, so each may overwrite what another has left there.
    """
    largest_first = sorted(sizes, reverse=True)  # so that the others fit into its memory
    into_pool = functools.partial(capture, torch.cuda.graph_pool_handle())
    with CAPTURE_LOCK, torch.cuda.stream(_capture_stream(device)):
        torch.cuda.synchronize(device)
        for size in largest_first:
            rehearse(size)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # neither the pool nor another stream could use it
        return {size: record(size, into_pool) for size in largest_first}


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one: torch keeps a cuBLAS workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
