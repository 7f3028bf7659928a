"""MXFP4: 4-bit floats (E2M1) in blocks, each block with a power of two as its scale."""

import attrs
import torch
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat
from core.formats.nvfp4 import NVFP4_BLOCK, Nvfp4Weight, decode_e2m1

MXFP4_BLOCK = 32

_BIAS = 127
_LARGEST_E4M3_EXPONENT = 8


@attrs.frozen(kw_only=True, eq=False)
class Mxfp4Weight(Weight):
    """The matrix is codes * 2^(exponents - 127), with an exponent per 32 inputs."""

    codes: Tensor
    """uint8 [outputs, inputs / 2]: two E2M1 values, the even input in the low bits."""

    exponents: Tensor
    """uint8 [outputs, inputs / 32]: the bits of E8M0 scales, of which 255 is NaN."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        values = torch.unflatten(decode_e2m1(self.codes[..., rows, :]), -1, (-1, MXFP4_BLOCK))
        return values.mul_(_scales(self.exponents[..., rows, :, None])).flatten(-2)

    def as_nvfp4(self) -> Nvfp4Weight:
        """The matrix for NVFP4's kernels, with the same codes.

        It is exact but for a block whose scale is under 2^-17 of its row's largest. E4M3 has no
        such scale, so that block is dropped.
        """
        blocks = torch.unflatten(self.codes, -1, (-1, MXFP4_BLOCK // 2))
        # A writer may give a block of zeros any scale, which must not count as the largest.
        exponents = self.exponents * ((blocks & 0x77).amax(-1) > 0)
        of_rows = exponents.amax(-1).clamp(min=_LARGEST_E4M3_EXPONENT) - _LARGEST_E4M3_EXPONENT
        relative = (exponents.float() - of_rows[..., None]).exp2_().to(torch.float8_e4m3fn)
        return Nvfp4Weight(
            codes=self.codes,
            block_scales=relative.repeat_interleave(MXFP4_BLOCK // NVFP4_BLOCK, -1),
            scales=_scales(of_rows),
        )


def _scales(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    largest = _BIAS - (inputs.bit_length() + 1) // 2
    return {
        "codes": Field((outputs, inputs // 2), torch.uint8, (0, 255)),
        "exponents": Field((outputs, inputs // MXFP4_BLOCK), torch.uint8, (largest - 3, largest)),
    }


MXFP4 = WeightFormat(name="mxfp4", record=Mxfp4Weight, fields=_fields, input_multiple=MXFP4_BLOCK)
