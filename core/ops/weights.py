"""Weight matrices as backends receive them: one record per format, whoever wrote the file."""

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError


@attrs.frozen(eq=False)
class DenseWeight:
    """Format "dense": unquantized values in the request's dtype."""

    values: Tensor
    """[outputs, inputs], or [experts, outputs, inputs] for a bank."""


def require_tensors(
    device: torch.device,
    dtype: torch.dtype | None,
    **expected: tuple[Tensor | None, tuple[int, ...] | None],
) -> None:
    """Refuse weights that are not what their request describes, as a kernel would misread them.

    Each keyword pairs a tensor with its shape, where None means that there should be none.
    Without a `dtype`, any will do.
    """
    for name, (tensor, shape) in expected.items():
        found = None if tensor is None else tuple(tensor.shape)
        if found != shape:
            raise ArchfitError(f"the request calls for {name} of shape {shape}, not {found}")
        if tensor is None:
            continue
        if tensor.device != device:
            raise ArchfitError(f"{name} is on {tensor.device}, but the selection is for {device}")
        if dtype not in (None, tensor.dtype):
            raise ArchfitError(f"the request calls for {name} in {dtype}, not {tensor.dtype}")
        if not tensor.is_contiguous():
            raise ArchfitError(f"{name} must be contiguous")
