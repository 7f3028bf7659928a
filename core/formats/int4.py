"""4-bit integer weights in groups, as AWQ and compressed-tensors make them."""

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats.base import Field, Variant, Weight, WeightFormat, nibbles

QUANTIZING_BYTES = 64 * 2**20
"""The most that `quantize` holds besides its input and its result."""

_SLAB_VALUES = QUANTIZING_BYTES // 16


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


def quantize(values: Tensor, group_size: int, order: Tensor | None = None) -> Int4Weight:
    """Round a matrix to the nearest of 16 even levels, which span each group's values and 0.

    With an `order`, row i of the result is row `order[i]`.
    """
    outputs, inputs = values.shape
    if group_size % 2 or inputs % group_size:
        raise ArchfitError(f"{inputs} inputs are not whole int4 groups of {group_size}")
    codes = values.new_empty((outputs, inputs // 2), dtype=torch.uint8)
    scales = values.new_empty((outputs, inputs // group_size))
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    step = max(1, _SLAB_VALUES // inputs)
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        slab = values[rows if order is None else order[rows]]
        codes[rows], scales[rows], zeros[rows] = _quantize_slab(slab, group_size)
    return Int4Weight(codes=codes, scales=scales, zeros=zeros)


def _quantize_slab(values: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = torch.unflatten(values.to(torch.float32, copy=True), 1, (-1, group_size))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low, high = low.clamp_(max=0), high.clamp_(min=0)
    # Codes are made for the scale as it is stored. A group of zeros must not get a scale of 0.
    scales = ((high - low) / 15).to(values.dtype).clamp_(min=torch.finfo(values.dtype).tiny)
    zeros = (-low / scales).round_().clamp_(0, 15)
    levels = groups.div_(scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8).flatten(1)
    return levels[:, ::2] | levels[:, 1::2] << 4, scales[..., 0], zeros[..., 0]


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
