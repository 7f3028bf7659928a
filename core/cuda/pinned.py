"""Page-locked host memory of an exact size. torch's own is rounded up to a power of two."""

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from cuda.bindings import driver

from core.cuda.capture import CAPTURE_LOCK
from core.cuda.sizes import divide_up
from core.errors import ArchfitError

_MIN_BYTES_PER_THREAD = 16 << 20
_FLAGS = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP

_dropped: deque[tuple[torch.Tensor, torch.device]] = deque()
"""Memory that was dropped but is still registered.

Unregistering would break a capture, so what is dropped during one waits for the next pin or drop.
"""


class Pinned:
    """Pinned host memory, which kernels and copies on `where` can read while this object lives."""

    def __init__(self, nbytes: int, where: torch.device, purpose: str) -> None:
        _unregister_dropped()
        self._where = where
        try:
            self.bytes = torch.from_numpy(_touched_pages(nbytes))
        except OSError as error:
            raise _cannot_pin(nbytes, purpose, str(error)) from error
        self.address = self.bytes.data_ptr()
        """The address that kernels use, which on Windows differs from the host's."""

        if where.type != "cuda":  # Launchers are dry-run on the CPU to compile for a described GPU.
            return
        with idle(where):
            (status,) = driver.cuMemHostRegister(self.address, nbytes, _FLAGS)
            if status:
                raise _cannot_pin(nbytes, purpose, status.name)
            weakref.finalize(self, _drop, self.bytes, where).atexit = False
            status, alias = driver.cuMemHostGetDevicePointer(self.address, 0)
            if status:
                raise _cannot_pin(nbytes, purpose, status.name)
        self.address = int(alias)

    def mapped(self) -> torch.Tensor:
        """The bytes as a tensor on the device, for torch's own kernels. It does not own them."""
        empty = torch.empty(0, dtype=torch.uint8, device=self._where)
        alias = torch._C._construct_storage_from_data_pointer(
            self.address, empty.device, len(self.bytes)
        )
        return empty.set_(alias, 0, self.bytes.shape, (1,))


def _touched_pages(nbytes: int) -> np.ndarray:
    """Map memory and fault its pages in on several threads. The driver would use only one."""
    if sys.platform == "linux":
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):  # a fork would copy pinned pages
            with contextlib.suppress(OSError):
                mapping.madvise(advice)
    else:
        mapping = mmap.mmap(-1, nbytes)
    pages = np.frombuffer(mapping, dtype=np.uint8)

    # These are bare threads, since an executor refuses work once the main thread has ended.
    parts = np.array_split(
        pages, min(os.cpu_count() or 1, divide_up(nbytes, _MIN_BYTES_PER_THREAD))
    )
    threads = [threading.Thread(target=np.copyto, args=[s[:: mmap.PAGESIZE], 0]) for s in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return pages


def _cannot_pin(nbytes: int, purpose: str, cause: str) -> ArchfitError:
    return ArchfitError(
        f"cannot pin {nbytes / 2**20:,.0f} MiB of host memory for {purpose}: {cause}. "
        "The host must have room for it, and Windows and WSL pin at most half of theirs"
    )


@contextlib.contextmanager
def idle(where: torch.device) -> Iterator[None]:
    """Wait for the device. That also makes its context current, which driver calls need."""
    with CAPTURE_LOCK, torch.cuda.device(where):
        torch.cuda.synchronize()
        yield


def _drop(memory: torch.Tensor, where: torch.device) -> None:
    _dropped.append((memory, where))
    # Waiting for the device would break a capture.
    if not torch.cuda.is_current_stream_capturing():
        _unregister_dropped()


def _unregister_dropped() -> None:
    # An empty queue ends the loop, even if another thread took the last.
    with contextlib.suppress(IndexError):
        while True:
            memory, where = _dropped.popleft()
            with idle(where):
                (status,) = driver.cuMemHostUnregister(memory.data_ptr())
            if status:
                raise RuntimeError(f"cuMemHostUnregister failed with {status.name}")
