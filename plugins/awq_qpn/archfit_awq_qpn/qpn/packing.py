"""Weights and activations, brought into the form that the kernels read."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_awq_qpn.qpn.sizes import Tiling, padded
from core import Device
from core.cuda import Kernel
from core.cuda.sizes import WARP, divide_up
from core.ops import Int4Weight

_SOURCE = Path(__file__).with_name("pack.cu")
_WARPS = 8


def pack(
    weight: Int4Weight,
    tiling: Tiling,
    device: Device,
    metadata_bytes: int,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the packed codes and metadata of a matrix or a bank. Nothing else is allocated."""
    *bank, outputs, pairs = weight.codes.shape
    codes = weight.codes.new_empty((*bank, *tiling.codes), dtype=torch.int32)
    metadata = weight.codes.new_empty((*bank, *tiling.metadata(metadata_bytes)))
    Kernel(_SOURCE, "pack", device, defines={"RECORD_BYTES": metadata_bytes}).launch(
        (codes.shape[:-3].numel(), divide_up(tiling.steps, _WARPS)), _WARPS * WARP,
        codes, metadata, *tiling,
        weight.codes, weight.scales, weight.zeros, outputs, 2 * pairs, interleaved,
    )  # fmt: skip
    return codes, metadata


def pad_to_steps(x: Tensor) -> Tensor:
    """Return x contiguous, aligned to 16 bytes and padded with zeros. That is usually x itself."""
    rows, inputs = x.shape
    if inputs == padded(inputs) and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    copy = x.new_zeros((rows, padded(inputs)))
    copy[:, :inputs] = x.detach()
    return copy
