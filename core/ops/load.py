"""Moving bytes from checkpoint files into the tensors that they belong in."""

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
    """A contiguous view on the device, whose dtype may be another."""

    pitch: int | None = None
    """For a slice of columns: `into` is a matrix, whose rows start this many values apart."""


class Load(Protocol):
    def start(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        """Begins to fill the tensors, behind what is queued on the caller's stream.

        The result waits for them: work queued on that stream after calling it sees every value.
        Others may be started meanwhile. A file that cannot be read is an `ArchfitError`.
        """

    def close(self) -> None:
        """Abandons what is unfinished, and holds no file, buffer or tensor until the next start."""


class ReferenceLoad:
    """Reads and copies at once, through one small buffer."""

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
    """A buffer holds many rows, or a piece of one."""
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
