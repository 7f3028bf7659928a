"""Weights and activations, brought into the form that the kernels read."""

from pathlib import Path

import torch
from torch import Tensor

from core.cuda.kernel import Argument, Kernel
from core.cuda.qpn.layout import Layout, padded
from core.cuda.sizes import WARP, divide_up
from core.device import Device
from core.errors import ArchfitError
from core.formats import (
    DenseWeight,
    Fp8BlockWeight,
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    Weight,
)

_SOURCE = Path(__file__).with_name("pack.cu")
_WARPS = 8


def pack(
    weight: Weight,
    layout: Layout,
    device: Device,
    biases: Tensor | None = None,
    interleaved: bool = False,
) -> dict[str, Tensor]:
    """Return the tensors of `layout.specs` for a matrix or a bank. Nothing else is allocated.

    With `interleaved`, the rows [gate | up] become alternating columns.
    """
    codes, group_scales, zeros, row_scales = _tensors_by_role(weight)
    *bank, outputs, _ = codes.shape
    packed = {
        name: codes.new_empty((*bank, *shape), dtype=dtype)
        for name, (dtype, shape) in layout.specs.items()
    }
    Kernel(_SOURCE, "pack", device, defines=layout.decoder.defines).launch(
        (codes.shape[:-2].numel() * layout.tiles, divide_up(layout.steps, _WARPS)), _WARPS * WARP,
        packed["codes"], packed.get("metadata"), layout.tiles, layout.steps, layout.group_steps,
        *_rows_of(codes), *_rows_of(group_scales), zeros, outputs, interleaved,
    )  # fmt: skip
    for name, values in (("scales", row_scales), ("biases", biases)):
        if values is not None:
            columns = packed[name].zero_()[..., :outputs]
            halves = torch.unflatten(columns, -1, (-1, 1 + interleaved)).mT
            halves.copy_(values.detach().view(halves.shape))
    return packed


def _tensors_by_role(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Return the codes, the groups' scales, their zero points, and the rows' scales."""
    match weight:
        case DenseWeight():
            return weight.values, None, None, None
        case Fp8Weight():
            return weight.values, None, None, weight.scales
        case Fp8BlockWeight():
            return weight.values, weight.scales, None, None
        case Int4Weight():
            return weight.codes, weight.scales, weight.zeros, None
        case Mxfp4Weight():
            return weight.codes, weight.exponents, None, None
        case Nvfp4Weight():
            return weight.codes, weight.block_scales, None, weight.scales
    raise ArchfitError(f"QPN has no decoder for a {type(weight).__name__}")


def _rows_of(tensor: Tensor | None) -> tuple[Argument, int]:
    """Return a tensor, and the bytes in each of its rows."""
    return tensor, 0 if tensor is None else tensor.shape[-1] * tensor.itemsize


def pad_to_steps(x: Tensor) -> Tensor:
    """Return x contiguous, aligned to 16 bytes and padded with zeros. That is usually x itself."""
    rows, inputs = x.shape
    if inputs == padded(inputs) and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    copy = x.new_zeros((rows, padded(inputs)))
    copy[:, :inputs] = x.detach()
    return copy
