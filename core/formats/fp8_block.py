"""Block FP8: E4M3 weights with a scale for each block of a matrix, as Qwen and DeepSeek ship it."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat
from core.formats.fp8 import FP8_MAX, round_dynamically


@attrs.frozen(kw_only=True, eq=False)
class Fp8BlockWeight(Weight):
    """The matrix is values * scales, with a scale per group of inputs. The last may be short."""

    values: Tensor
    """float8_e4m3fn [outputs, inputs]"""

    scales: Tensor
    """float32 [outputs, groups]. Each row of a block has a copy of its scale, so that a fused
    projection or a rank's slice may end inside a block."""

    @property
    def group_size(self) -> int:
        """It is a power of two, and only one of those gives this many groups."""
        least = -(-self.values.shape[-1] // self.scales.shape[-1])
        return 1 << (least - 1).bit_length()

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        scales = self.scales[..., rows, :].repeat_interleave(self.group_size, -1)
        return self.values[..., rows, :].float().mul_(scales[..., : self.values.shape[-1]])

    def round_inputs(self, x: Tensor) -> Tensor:
        groups = F.pad(x, (0, -x.shape[-1] % self.group_size)).unflatten(-1, (-1, self.group_size))
        return round_dynamically(groups).flatten(-2)[..., : x.shape[-1]]


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    groups, typical = -(-inputs // (variant.group_size or inputs)), inputs**-0.5 / 270
    return {
        "values": Field((outputs, inputs), torch.float8_e4m3fn, (-FP8_MAX, FP8_MAX)),
        "scales": Field((outputs, groups), torch.float32, (typical / 4, 1.75 * typical)),
    }


FP8_BLOCK = WeightFormat(
    name="fp8_block",
    record=Fp8BlockWeight,
    fields=_fields,
    ragged_groups=True,
    variants=[Variant(group_size=128, dynamic_inputs=True), Variant(group_size=32)],
)
