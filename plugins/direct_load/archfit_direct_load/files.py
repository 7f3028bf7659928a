"""Files that many threads read at once."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from archfit_direct_load.jobs import GAP_BYTES, Extent
from core import ArchfitError

WAY_OUT = "`--force load=reference` does without"

_MOST_PIECES = 1024  # IOV_MAX
_DISCARDED = memoryview(bytearray(GAP_BYTES))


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

    def read(self, extents: Sequence[Extent], into: memoryview) -> int:
        """End to end, and gives their size. Unlike a mapping, this adds nothing to the process."""
        for file, offset, pieces in _sweeps(extents, into):
            while pieces:
                try:
                    count = os.preadv(self._descriptors[file], pieces[:_MOST_PIECES], offset)
                except OSError as error:
                    raise _unreadable(file, error) from error
                if not count:
                    raise ArchfitError(f"{file} ends in the middle of a tensor")
                offset, pieces = offset + count, _after(pieces, count)
        return sum(extent.nbytes for extent in extents)

    def evict(self, extents: Iterable[Extent] | None = None) -> None:
        """From the page cache, which keeps the pages that an extent shares with others."""
        whole = (Extent(file, 0, 0) for file in self._descriptors)
        for file, offset, nbytes in whole if extents is None else extents:
            with contextlib.suppress(OSError):  # it is advice, which some file systems refuse
                os.posix_fadvise(self._descriptors[file], offset, nbytes, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def _sweeps(
    extents: Sequence[Extent], into: memoryview
) -> list[tuple[Path, int, list[memoryview]]]:
    """Extents that lie close together, as experts' scales do, are scattered by one call."""
    if len(extents) == 1:
        return [(extents[0].file, extents[0].offset, [into[: extents[0].nbytes]])]
    sweeps: list[tuple[Path, int, list[memoryview]]] = []
    ends = itertools.accumulate(extent.nbytes for extent in extents)
    placed = sorted(zip(extents, ends, strict=True), key=lambda pair: pair[0].offset)
    last, end = None, 0
    for (file, offset, nbytes), stop in placed:
        if file == last and 0 <= offset - end <= GAP_BYTES:
            sweeps[-1][2].append(_DISCARDED[: offset - end])
        else:
            sweeps.append((file, offset, []))
        sweeps[-1][2].append(into[stop - nbytes : stop])
        last, end = file, offset + nbytes
    return sweeps


def _after(pieces: list[memoryview], count: int) -> list[memoryview]:
    """What is left of them to fill."""
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [piece[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return []


def _unreadable(file: Path, error: OSError) -> ArchfitError:
    advice = f"; raise `ulimit -n`, or {WAY_OUT} holding them" * (error.errno == errno.EMFILE)
    return ArchfitError(f"{file} cannot be read: {error.strerror}{advice}")
