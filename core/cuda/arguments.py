"""Host-side checks and copies that make tensors what a kernel assumes them to be."""

import torch
import torch.nn.functional as F
from torch import Tensor

from core.device import Device
from core.errors import ArchfitError

PIECE_VALUES = 8
"""The number of 16-bit values in a piece: the 16 bytes of the widest load."""


def home_of(device: Device) -> torch.device:
    """Return where a device's tensors live. For dry runs, a described GPU's are on the CPU."""
    return device.torch_device if device.is_here else torch.device("cpu")


def require_form(
    name: str, tensor: Tensor, device: Device, dtype: torch.dtype, *shape: int
) -> None:
    if tensor.device != (where := home_of(device)):
        raise ArchfitError(f"{name} must be on the device {where}, not {tensor.device}")
    if tensor.dtype != dtype:
        raise ArchfitError(f"{name} must have the dtype {dtype}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ArchfitError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")


def in_whole_pieces(x: Tensor) -> Tensor:
    """Return a 16-bit matrix aligned and zero-padded, so that its rows load 16 bytes at a time."""
    if missing := -x.shape[1] % PIECE_VALUES:
        return F.pad(x, (0, missing)).contiguous()
    if x.data_ptr() % 16 == 0 and x.stride(0) % PIECE_VALUES == 0 and x.stride(1) == 1:
        return x
    return x.new_empty(x.shape).copy_(x)


def row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)
