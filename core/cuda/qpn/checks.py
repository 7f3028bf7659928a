"""Host-side checks of what the kernels assume about their arguments."""

import torch
from torch import Tensor

from core.cuda.qpn.layout import DECODERS
from core.cuda.qpn.sizes import limits
from core.device import Device
from core.errors import ArchfitError
from core.ops import GemmRequest, MoeRequest


def require_request(request: GemmRequest | MoeRequest, device: Device) -> None:
    """Check the request, for callers that build a kernel without going through a selection."""
    if request.dtype != torch.float16 or request.format not in DECODERS:
        raise ArchfitError(f"QPN takes float16 with {' or '.join(DECODERS)} weights, not {request}")
    for reason in limits(request, device):
        raise ArchfitError(f"QPN {reason}")


def require_aligned(name: str, tensor: Tensor, alignment: int) -> None:
    if not tensor.is_contiguous():
        raise ArchfitError(f"{name} must be contiguous, but has the strides {tensor.stride()}")
    if excess := tensor.data_ptr() % alignment:
        raise ArchfitError(f"{name} needs an alignment of {alignment} bytes, but is {excess} off")


def require_no_overlap(name: str, tensors: dict[str, Tensor]) -> None:
    """Check that the tensor `name` overlaps none of the others. All must be contiguous."""
    start, size = tensors[name].data_ptr(), tensors[name].nbytes
    for other, tensor in tensors.items():
        theirs = tensor.data_ptr()
        if other != name and max(start, theirs) < min(start + size, theirs + tensor.nbytes):
            raise ArchfitError(f"{name} is written, so it must not alias {other}")


def leading(tensor: Tensor) -> int:
    """Return the length of the first axis, or 0 for a scalar, which `require_form` refuses."""
    return tensor.shape[0] if tensor.dim() else 0
