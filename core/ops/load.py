"""Moving bytes from checkpoint files into the tensors that they belong in."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.ops.request import Request
from core.units import MiB

STAGING_BYTES = 16 * MiB


@attrs.frozen(kw_only=True)
class LoadRequest(Request["Load"]):
    op = "load"


@attrs.frozen(kw_only=True, eq=False)
class Transfer:
    """Fill `into` with the values that start `offset` bytes into `file`, stored as `dtype`."""

    file: Path
    offset: int
    dtype: torch.dtype
    into: Tensor
    """A contiguous view on the device. Its dtype may differ from the stored one."""

    pitch: int | None = None
    """For a slice of columns, the distance between rows in the file, in values.

    `into` is then a matrix.
    """


class Load(Protocol):
    def start(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        """Begin to fill the tensors, after the work that is queued on the caller's stream.

        Returns a function that waits for them: work queued on that stream after calling it sees
        every value. Other transfers may be started meanwhile. A file that cannot be read raises an
        `ArchfitError`.
        """

    def close(self) -> None:
        """Abandon unfinished transfers, and hold no file, buffer or tensor until the next start."""


class ReferenceLoad:
    """Reads and copies synchronously, through one small buffer."""

    def start(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu")
        for transfer in transfers:
            try:
                _fill(transfer, staging)
            except OSError as error:
                raise ArchfitError(f"{transfer.file} cannot be read: {error.strerror}") from error
        return lambda: None

    def close(self) -> None:
        pass


def _fill(transfer: Transfer, staging: Tensor) -> None:
    """Do one transfer. The staging buffer holds many rows at a time, or a piece of one."""
    itemsize, memory = transfer.dtype.itemsize, staging.numpy().data
    values = transfer.into.view(-1)
    width = transfer.into.shape[1] if transfer.pitch else len(values)
    row_bytes, pitch_bytes, done = width * itemsize, (transfer.pitch or 0) * itemsize, 0
    with transfer.file.open("rb", buffering=0) as file:
        for piece in values.split(STAGING_BYTES // itemsize):
            filled, nbytes = 0, len(piece) * itemsize
            while filled < nbytes:
                row, column = divmod(done + filled, row_bytes)
                file.seek(transfer.offset + row * pitch_bytes + column)
                end = min(nbytes, filled + row_bytes - column)
                if not (count := file.readinto(memory[filled:end])):
                    raise ArchfitError(f"{transfer.file} ends in the middle of a tensor")
                filled += count
            piece.copy_(staging[:nbytes].view(transfer.dtype))
            done += nbytes
        if _is_on_unified_memory(values):  # The page cache would hold the weights a second time.
            with contextlib.suppress(OSError):  # This is advice, which some file systems refuse.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _is_on_unified_memory(tensor: Tensor) -> bool:
    is_integrated = tensor.is_cuda and torch.cuda.get_device_properties(tensor.device).is_integrated
    return bool(is_integrated) and hasattr(os, "posix_fadvise")
