"""Files that many threads read at once."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from archfit_direct_load.jobs import GAP_BYTES, Extent
from core import ArchfitError

FALLBACK_HINT = "`--force load=reference` does without"

_IOV_MAX = 1024
_DISCARDED = memoryview(bytearray(GAP_BYTES))


class Files:
    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def open(self, files: Iterable[Path]) -> None:
        """Open the files. Call this on one thread, before any other thread reads them."""
        for file in set(files) - self._descriptors.keys():
            try:
                self._descriptors[file] = os.open(file, os.O_RDONLY)
            except OSError as error:
                raise _unreadable(file, error) from error

    def read(self, extents: Sequence[Extent], into: memoryview) -> int:
        """Read the extents back to back, and return their total size.

        Unlike mmap, reading does not add the file's pages to the process's memory.
        """
        for file, offset, buffers in _vectored_reads(extents, into):
            while buffers:
                try:
                    count = os.preadv(self._descriptors[file], buffers[:_IOV_MAX], offset)
                except OSError as error:
                    raise _unreadable(file, error) from error
                if not count:
                    raise ArchfitError(f"{file} ends in the middle of a tensor")
                offset, buffers = offset + count, _remaining(buffers, count)
        return sum(extent.nbytes for extent in extents)

    def evict(self, extents: Iterable[Extent] | None = None) -> None:
        """Drop the extents, or all files, from the page cache. Partly covered pages stay."""
        whole = (Extent(file, 0, 0) for file in self._descriptors)
        for file, offset, nbytes in whole if extents is None else extents:
            # This is only advice, which some file systems refuse.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptors[file], offset, nbytes, os.POSIX_FADV_DONTNEED)

    def flush(self) -> None:
        """Write out what a download has just left in the page cache, or it cannot be evicted."""
        for descriptor in self._descriptors.values():
            with contextlib.suppress(OSError):  # A read-only file system has nothing to write.
                os.fdatasync(descriptor)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _vectored_reads(
    extents: Sequence[Extent], into: memoryview
) -> list[tuple[Path, int, list[memoryview]]]:
    """Group extents that lie close together, as experts' scales do, into one preadv each."""
    if len(extents) == 1:
        return [(extents[0].file, extents[0].offset, [into[: extents[0].nbytes]])]
    reads: list[tuple[Path, int, list[memoryview]]] = []
    ends = itertools.accumulate(extent.nbytes for extent in extents)
    placed = sorted(zip(extents, ends, strict=True), key=lambda pair: pair[0].offset)
    last, end = None, 0
    for (file, offset, nbytes), stop in placed:
        if file == last and 0 <= offset - end <= GAP_BYTES:
            reads[-1][2].append(_DISCARDED[: offset - end])
        else:
            reads.append((file, offset, []))
        reads[-1][2].append(into[stop - nbytes : stop])
        last, end = file, offset + nbytes
    return reads


def _remaining(buffers: list[memoryview], count: int) -> list[memoryview]:
    """Return what is left to fill of the buffers after `count` bytes."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []


def _unreadable(file: Path, error: OSError) -> ArchfitError:
    advice = f"; raise `ulimit -n`, or {FALLBACK_HINT} holding them" * (error.errno == errno.EMFILE)
    return ArchfitError(f"{file} cannot be read: {error.strerror}{advice}")
