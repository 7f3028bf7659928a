"""4-bit integer weights in groups, as AWQ and compressed-tensors make them."""

import attrs
import torch
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat, nibbles


@attrs.frozen(kw_only=True, eq=False)
class Int4Weight(Weight):
    """The matrix is (codes - zeros) * scales, with a zero and a scale per group of inputs."""

    codes: Tensor
    """uint8 [outputs, inputs / 2]: two values of 0 to 15, the even input in the low bits."""

    scales: Tensor
    """[outputs, groups], in the request's dtype."""

    zeros: Tensor | None = None
    """uint8 [outputs, groups], if the request has `zero_points`. Otherwise each is 8."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        scales = self.scales[..., rows, :, None]
        zeros = 8 if self.zeros is None else self.zeros[..., rows, :, None]
        codes = torch.unflatten(nibbles(self.codes[..., rows, :]), -1, (scales.shape[-2], -1))
        return codes.float().sub_(zeros).mul_(scales).flatten(-2)


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    by_group, gain = (outputs, inputs // (variant.group_size or inputs)), inputs**-0.5
    fields = {
        "codes": Field((outputs, inputs // 2), torch.uint8, (0, 255)),
        "scales": Field(by_group, dtype, (gain / 12, gain / 4)),
    }
    if variant.zero_points:
        fields["zeros"] = Field(by_group, torch.uint8, (0, 15))
    return fields


INT4 = WeightFormat(
    name="int4",
    record=Int4Weight,
    fields=_fields,
    input_multiple=2,
    variants=[Variant(group_size=128, zero_points=True), Variant(group_size=32)],
)
