"""How both operands lie in memory.

Codes are row by row, as in a checkpoint. Rows are padded with zeros to whole tiles, and so is K,
so that the GEMM loads nothing but whole tiles.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from core import Device
from core.cuda.sizes import round_up
from core.ops import GemmRequest, GemmWeights, Nvfp4Weight

NAME = "rows-128x256-scales-128x4"

OUTPUTS = 128
"""The weight rows of a tile."""

INPUTS = 256
"""What K is padded to a multiple of."""


class Packed(NamedTuple):
    """A weight of padded size [N, K]. With SwiGLU, gate and up rows alternate."""

    codes: Tensor
    """uint8 [N, K / 2]"""

    block_scales: Tensor
    """float8_e4m3fn [N * K / 16], swizzled."""

    scales: Tensor
    """float32 [N, 1]: a row's global scale times the input's."""

    bias: Tensor | None
    input_scale: Tensor
    gain: Tensor | None


def pack(request: GemmRequest, weights: GemmWeights[Nvfp4Weight]) -> Packed:
    weight, outputs = weights.weight, request.out_features
    inputs, halves = round_up(request.in_features, INPUTS), 2 if request.swiglu else 1
    assert weight.input_scale is not None

    def in_tiles(matrix: Tensor, width: int = 1) -> Tensor:
        source = matrix.view(halves, outputs // halves, -1).transpose(0, 1)
        tiles = matrix.new_zeros((round_up(outputs, OUTPUTS), width))
        tiles[:outputs].view(-1, halves, width)[..., : source.shape[2]] = source
        return tiles

    codes = in_tiles(weight.codes, inputs // 2)
    blocks = in_tiles(weight.block_scales.view(torch.uint8), inputs // 16)
    # The instruction's block scales have no sign, so a negative scale flips its block's codes.
    codes.view(*blocks.shape, 8).bitwise_xor_((blocks >> 7)[..., None] * 0x88)
    return Packed(
        codes=codes,
        block_scales=swizzle(blocks & 0x7F, OUTPUTS).view(torch.float8_e4m3fn),
        scales=in_tiles(weight.scales * weight.input_scale),
        bias=None if weights.bias is None else in_tiles(weights.bias),
        input_scale=weight.input_scale,
        gain=weights.norm,
    )


def weight_bytes(request: GemmRequest, device: Device, **options: str) -> int:
    """Count the codes, their block scales, and a scale for each row."""
    inputs = round_up(request.in_features, INPUTS)
    return round_up(request.out_features, OUTPUTS) * (inputs // 2 + inputs // 16 + 4)


def swizzle(scales: Tensor, tile: int) -> Tensor:
    """Scales [rows, blocks] in runs of `tile` rows by 4 blocks, rows 32 apart side by side.

    For a tile of 128 that is the order in which sm_100 copies them to tensor memory.
    """
    runs = scales.view(-1, tile // 32, 32, scales.shape[1] // 4, 4)
    return runs.permute(0, 3, 2, 1, 4).flatten()
