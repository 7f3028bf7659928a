"""Moving bytes from checkpoint files into the tensors that they belong in."""

from collections.abc import Sequence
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
class LoadRequest(Request):
    op = "load"


@attrs.frozen(kw_only=True, eq=False)
class Transfer:
    """Fill `into` with the values that start `offset` bytes into `file`, stored as `dtype`."""

    file: Path
    offset: int
    dtype: torch.dtype
    into: Tensor
    """A contiguous view on the device, whose dtype may be another."""


class Load(Protocol):
    def __call__(self, transfers: Sequence[Transfer]) -> None:
        """Work queued on the caller's stream afterwards sees every value."""


def reference_load(transfers: Sequence[Transfer]) -> None:
    """Read and copy, through one small buffer."""
    staging = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu")
    for transfer in transfers:
        itemsize = transfer.dtype.itemsize
        with transfer.file.open("rb") as file:
            file.seek(transfer.offset)
            for piece in transfer.into.view(-1).split(STAGING_BYTES // itemsize):
                raw = staging[: len(piece) * itemsize]
                if file.readinto(raw.numpy().data) != len(raw):
                    raise ArchfitError(f"{transfer.file} ends in the middle of a tensor")
                piece.copy_(raw.view(transfer.dtype))
