"""8-bit integer weights with a scale for each row."""

import attrs
import torch
from torch import Tensor

from core.formats import Field, Variant, Weight, WeightFormat


@attrs.frozen(eq=False)
class Int8Weight(Weight):
    codes: Tensor
    scales: Tensor

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        return self.codes[..., rows, :].float() * self.scales[..., rows, None]


def fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    step = inputs**-0.5 / 74
    return {
        "codes": Field((outputs, inputs), torch.int8, typical=(-127, 127)),
        "scales": Field((outputs,), torch.float32, typical=(step / 2, 1.5 * step)),
    }


INT8 = WeightFormat(name="int8", record=Int8Weight, fields=fields)
