"""Holding work that no plan counts, such as tuning or a trial, to a user's `memory_limit`."""

import contextlib
from collections.abc import Iterator

import torch

from core.device.device import Device
from core.units import MiB

CONTEXT_BYTES = 768 * MiB
"""What a process takes of a GPU outside torch's allocator, with cuBLAS and our kernels loaded."""


@contextlib.contextmanager
def capped(device: Device, limit: int | None) -> Iterator[None]:
    """Beyond `limit`, which includes the context, torch runs out of memory as on a smaller card.

    What the process holds already does not count, and a tighter cap of its own stays.
    """
    if limit is None or (index := device.index) is None:
        yield
        return
    allowed = torch.cuda.memory_allocated(index) + max(0, limit - CONTEXT_BYTES)
    total = torch.cuda.get_device_properties(index).total_memory
    before = torch.cuda.get_per_process_memory_fraction(index)
    torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)
