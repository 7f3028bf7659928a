"""What a kernel takes for granted about a pointer, checked on the host."""

import torch
from torch import Tensor

from core import ArchfitError
from core.cuda.weight_only import int4_limits
from core.ops import GemmRequest, MoeRequest


def require_request(request: GemmRequest | MoeRequest) -> None:
    """For callers that no selection stands in front of."""
    if (request.dtype, request.format) != (torch.float16, "int4"):
        raise ArchfitError(f"QPN takes float16 with int4 weights, not {request}")
    for reason in int4_limits(request):
        raise ArchfitError(f"QPN {reason}")


def require_placement(name: str, tensor: Tensor, alignment: int) -> None:
    if not tensor.is_contiguous():
        raise ArchfitError(f"{name} must be contiguous, but has the strides {tensor.stride()}")
    if excess := tensor.data_ptr() % alignment:
        raise ArchfitError(f"{name} needs an alignment of {alignment} bytes, but is {excess} off")


def require_apart(name: str, tensors: dict[str, Tensor]) -> None:
    """That one shares no byte with the rest, all of which are contiguous."""
    start, size = tensors[name].data_ptr(), tensors[name].nbytes
    for other, tensor in tensors.items():
        theirs = tensor.data_ptr()
        if other != name and max(start, theirs) < min(start + size, theirs + tensor.nbytes):
            raise ArchfitError(f"{name} is written, so it must not alias {other}")


def leading(tensor: Tensor) -> int:
    """The length of the first axis. A scalar is left for `require_form` to refuse."""
    return tensor.shape[0] if tensor.dim() else 0
