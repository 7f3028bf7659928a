"""Files that many threads read at once."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from archfit_direct_load.jobs import Extent
from core import ArchfitError


class Files:
    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def open(self, files: Iterable[Path]) -> None:
        """On one thread, before any other reads them."""
        for file in set(files) - self._descriptors.keys():
            try:
                self._descriptors[file] = os.open(file, os.O_RDONLY)
            except OSError as error:
                raise _unreadable(file, error) from error

    def read(self, extents: Iterable[Extent], into: memoryview) -> None:
        """Reading, unlike mapping, leaves the file's pages out of the process's memory."""
        for file, offset, nbytes in extents:
            while nbytes:
                try:
                    count = os.preadv(self._descriptors[file], [into[:nbytes]], offset)
                except OSError as error:
                    raise _unreadable(file, error) from error
                if not count:
                    raise ArchfitError(f"{file} ends in the middle of a tensor")
                into, offset, nbytes = into[count:], offset + count, nbytes - count

    def evict(self, extents: Iterable[Extent] | None = None) -> None:
        """From the page cache, which keeps the pages that an extent shares with others."""
        whole = (Extent(file, 0, 0) for file in self._descriptors)
        for file, offset, nbytes in whole if extents is None else extents:
            with contextlib.suppress(OSError):  # it is advice, which some file systems refuse
                os.posix_fadvise(self._descriptors[file], offset, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _unreadable(file: Path, error: OSError) -> ArchfitError:
    return ArchfitError(f"{file} cannot be read: {error.strerror}")
