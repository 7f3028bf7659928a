"""Unquantized weights."""

import attrs
import torch
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat


@attrs.frozen(eq=False)
class DenseWeight(Weight):
    values: Tensor
    """[outputs, inputs], in the request's dtype."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        return self.values[..., rows, :].float()


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    bound = 1.7 * inputs**-0.5
    return {"values": Field((outputs, inputs), dtype, (-bound, bound))}


DENSE = WeightFormat(name="dense", record=DenseWeight, fields=_fields)
