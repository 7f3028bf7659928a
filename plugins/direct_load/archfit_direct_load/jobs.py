"""Splits and merges transfers into jobs that each fill one buffer and take one copy."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from core.ops import Transfer

GAP_BYTES = 256 << 10
"""The largest gap to read through. Reading this much costs about as much as another call."""


class Extent(NamedTuple):
    file: Path
    offset: int
    nbytes: int


class Job(NamedTuple):
    """One buffer's worth of work. The extents, back to back, hold the stored values of `into`."""

    extents: list[Extent]
    dtype: torch.dtype
    into: Tensor
    pitch: int | None = None


def make_jobs(transfers: Iterable[Transfer], capacity: int) -> Iterator[Job]:
    """Neighbours in one tensor share jobs, so a bank of small experts moves in large copies."""
    run: list[Transfer] = []
    for transfer in transfers:
        if not transfer.into.numel():
            continue
        if _has_gaps(transfer) and _pitch_bytes(transfer) <= min(GAP_BYTES, capacity):
            yield from _with_gaps(transfer, capacity)
            continue
        if run and not _follows(run[-1], transfer):
            yield from _packed(run, capacity)
            run = []
        run.append(transfer)
    if run:
        yield from _packed(run, capacity)


def merge_extents(extents: Iterable[Extent]) -> list[Extent]:
    """Merge adjacent extents."""
    found: list[Extent] = []
    for extent in sorted(extents):
        if found and (found[-1].file, found[-1].offset + found[-1].nbytes) == extent[:2]:
            found[-1] = found[-1]._replace(nbytes=found[-1].nbytes + extent.nbytes)
        else:
            found.append(extent)
    return found


def _packed(run: list[Transfer], capacity: int) -> Iterator[Job]:
    """Treat adjacent transfers as one tensor and cut it into buffers, even inside an extent."""
    dtype, count = run[0].dtype, sum(transfer.into.numel() for transfer in run)
    into = run[0].into.as_strided((count,), (1,))
    if into.dtype == dtype:
        into, dtype = into.view(torch.uint8), torch.uint8
    extents = (extent for transfer in run for extent in _extents(transfer))
    left = 0
    for piece in into.split(capacity // dtype.itemsize):
        taken, room = [], piece.numel() * dtype.itemsize
        while room:
            if not left:
                file, offset, left = next(extents)
            size = min(left, room)
            taken.append(Extent(file, offset, size))
            offset, left, room = offset + size, left - size, room - size
        yield Job(taken, dtype, piece)


def _with_gaps(transfer: Transfer, capacity: int) -> Iterator[Job]:
    """Read rows that lie close together along with their gaps, which the device then drops."""
    pitch, offset = _pitch_bytes(transfer), transfer.offset
    for rows in transfer.into.split(capacity // pitch):
        nbytes = (len(rows) - 1) * pitch + rows.shape[1] * transfer.dtype.itemsize
        yield Job([Extent(transfer.file, offset, nbytes)], transfer.dtype, rows, transfer.pitch)
        offset += len(rows) * pitch


def _extents(transfer: Transfer) -> list[Extent]:
    """Return one extent, or one for each row if the rows have gaps between them."""
    rows = len(transfer.into) if _has_gaps(transfer) else 1
    nbytes, pitch = transfer.into.numel() // rows * transfer.dtype.itemsize, _pitch_bytes(transfer)
    return [Extent(transfer.file, transfer.offset + row * pitch, nbytes) for row in range(rows)]


def _has_gaps(transfer: Transfer) -> bool:
    return transfer.pitch is not None and transfer.pitch != transfer.into.shape[1]


def _pitch_bytes(transfer: Transfer) -> int:
    return (transfer.pitch or 0) * transfer.dtype.itemsize


def _follows(last: Transfer, transfer: Transfer) -> bool:
    """Whether `transfer` continues `last` in the same storage, so that one view can span both."""
    before, after = last.into, transfer.into
    return (
        (last.dtype, before.dtype) == (transfer.dtype, after.dtype)
        and before.data_ptr() + before.nbytes == after.data_ptr()
        and before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
    )
