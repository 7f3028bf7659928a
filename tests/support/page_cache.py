"""What the kernel holds of a file in its page cache."""

import ctypes
import mmap
import os

import pytest


def cached_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapping:
        pages = (ctypes.c_ubyte * (len(mapping) // mmap.PAGESIZE))()
        start = ctypes.byref(ctypes.c_char.from_buffer(mapping))
        assert ctypes.CDLL(None).mincore(start, len(mapping), pages) == 0
        del start
    return sum(page & 1 for page in pages) / len(pages)


def evict_or_skip(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path):
        pytest.skip("this file system keeps its files in memory")
