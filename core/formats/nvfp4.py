"""NVFP4: 4-bit floats (E2M1) in blocks, each block with an FP8 scale."""

import attrs
import torch
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat, nibbles
from core.formats.fp8 import FP8_MAX, divide, input_scale, round_to_fp8, row_scales

NVFP4_BLOCK = 16

_FP4_MAX = 6.0


@attrs.frozen(kw_only=True, eq=False)
class Nvfp4Weight(Weight):
    """The matrix is codes * (block_scales * scales), with a block scale per 16 inputs."""

    codes: Tensor
    """uint8 [outputs, inputs / 2]: two E2M1 values, the even input in the low bits."""

    block_scales: Tensor
    """float8_e4m3fn [outputs, inputs / 16]"""

    scales: Tensor
    """float32 [outputs]: the global scale, so that fused projections each keep their own."""

    input_scale: Tensor | None = None
    """float32 [], if the request has `quantized_inputs`."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        values = decode_e2m1(self.codes[..., rows, :])
        scales = self.block_scales[..., rows, :].float() * self.scales[..., rows, None]
        return torch.unflatten(values, -1, (-1, NVFP4_BLOCK)).mul_(scales[..., None]).flatten(-2)

    def round_inputs(self, x: Tensor) -> Tensor:
        assert self.input_scale is not None
        blocks = x.float().unflatten(-1, (-1, NVFP4_BLOCK))
        peaks = blocks.abs().amax(-1, keepdim=True)
        # The divisor is a tensor, because CUDA would multiply by a scalar's rounded inverse.
        steps = peaks / torch.full_like(peaks, _FP4_MAX)
        scales = round_to_fp8(divide(steps, self.input_scale)) * self.input_scale
        values = divide(blocks, scales).clamp(-_FP4_MAX, _FP4_MAX)
        spacing = 0.5 + 0.5 * (values.abs() >= 2) + 1.0 * (values.abs() >= 4)
        return ((values / spacing).round() * spacing * scales).flatten(-2)  # ties to even


def decode_e2m1(pairs: Tensor) -> Tensor:
    """An E2M1 value's bits, at their places in a float16, are that value times 2^-14."""
    codes = nibbles(pairs).short()
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(2**14)


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    fields = {
        "codes": Field((outputs, inputs // 2), torch.uint8, (0, 255)),
        "block_scales": Field((outputs, inputs // NVFP4_BLOCK), torch.float8_e4m3fn, (32, FP8_MAX)),
        "scales": row_scales(outputs, inputs**-0.5 / 800),
    }
    if variant.quantized_inputs:
        fields["input_scale"] = input_scale(_FP4_MAX * FP8_MAX)
    return fields


NVFP4 = WeightFormat(
    name="nvfp4",
    record=Nvfp4Weight,
    fields=_fields,
    input_multiple=NVFP4_BLOCK,
    variants=[Variant(quantized_inputs=True)],
)
