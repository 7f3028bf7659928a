"""Running out of memory, on a GPU or on the host."""

import contextlib
from collections.abc import Iterator

import torch

from core.errors import ArchfitError, summarize


class OutOfMemoryError(ArchfitError, torch.OutOfMemoryError):
    """The device ran out of memory, although the plan fitted when it was made."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. torch's CPU allocator raises a plain RuntimeError for that."""
    is_cpus = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpus or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextlib.contextmanager
def explaining_shortage(device: torch.device) -> Iterator[None]:
    """Turns a failed allocation into an `OutOfMemoryError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, ArchfitError) or not is_out_of_memory(error):
            raise
        if isinstance(error, torch.OutOfMemoryError) or device.type == "cpu":
            problem = (
                f"{device} ran out of memory; if other programs share it, set memory_limit to "
                "what they leave"
            )
        else:
            problem = "the host ran out of memory"
        raise OutOfMemoryError(f"{problem} ({summarize(error)})") from error
