"""Enforcing a user's `memory_limit` on work that no plan counts, such as tuning or a trial."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from core.device.device import Device
from core.units import MiB

CONTEXT_BYTES = 768 * MiB
"""What a process takes of a GPU outside torch's allocator, with cuBLAS and our kernels loaded."""

Cap = Callable[[], contextlib.AbstractContextManager[None]]


def cap_from_now(device: Device, limit: int | None) -> Cap:
    """Return a cap for later work. All that the process allocates from now on counts against it."""
    held = 0 if limit is None or device.index is None else torch.cuda.memory_allocated(device.index)
    return functools.partial(capped, device, limit, held)


@contextlib.contextmanager
def capped(device: Device, limit: int | None, held: int | None = None) -> Iterator[None]:
    """Make torch run out of memory beyond `limit`, context included, as on a smaller card.

    The bytes `held` do not count. By default they are all that the process has allocated. A tighter
    cap that is already in force stays.
    """
    if limit is None or (index := device.index) is None:
        yield
        return
    held = torch.cuda.memory_allocated(index) if held is None else held
    allowed = held + max(0, limit - CONTEXT_BYTES)
    total = torch.cuda.get_device_properties(index).total_memory
    before = torch.cuda.get_per_process_memory_fraction(index)
    torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def room_under_cap(index: int) -> int:
    total: int = torch.cuda.get_device_properties(index).total_memory
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return allowed - torch.cuda.memory_allocated(index)
