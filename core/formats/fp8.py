"""FP8 (E4M3) weights with a scale for each row."""

import attrs
import torch
from torch import Tensor

from core.formats.base import Field, Variant, Weight, WeightFormat

FP8_MAX = 448.0

_LEAST_DYNAMIC_SCALE = 2.0**-100  # so that a kernel may multiply by its reciprocal


@attrs.frozen(kw_only=True, eq=False)
class Fp8Weight(Weight):
    """The matrix is values * scales."""

    values: Tensor
    """float8_e4m3fn [outputs, inputs]"""

    scales: Tensor
    """float32 [outputs], so that fused projections each keep their own."""

    input_scale: Tensor | None = None
    """float32 [], if the request has `quantized_inputs`."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        return self.values[..., rows, :].float() * self.scales[..., rows, None]

    def round_inputs(self, x: Tensor) -> Tensor:
        if self.input_scale is None:
            return round_dynamically(x)
        return round_to_fp8(divide(x.float(), self.input_scale)) * self.input_scale


def round_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def round_dynamically(x: Tensor) -> Tensor:
    """Round each vector of the last axis to FP8, with the scale that makes its peak 448."""
    peaks = x.abs().amax(-1, keepdim=True).float()
    # The divisor is a tensor, because CUDA would multiply by a scalar's rounded inverse.
    scales = (peaks / torch.full_like(peaks, FP8_MAX)).clamp_(min=_LEAST_DYNAMIC_SCALE)
    return round_to_fp8(x / scales) * scales


def divide(x: Tensor, scale: Tensor) -> Tensor:
    """Divide by a scale. One of 0, as an empty block or an uncalibrated expert has, gives 0."""
    return torch.where(scale > 0, x / scale, 0)


def row_scales(outputs: int, typical: float) -> Field:
    return Field((outputs,), torch.float32, (typical / 2, 1.5 * typical))


def input_scale(largest_code: float) -> Field:
    """Fused projections each store a scale for their common input.

    The largest is taken, since it clips nothing.
    """
    step = 16 / largest_code
    return Field((), torch.float32, (step, 2 * step), merge=_largest)


def _largest(scales: Tensor) -> Tensor:
    return scales.amax(-1)


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    fields = {
        "values": Field((outputs, inputs), torch.float8_e4m3fn, (-FP8_MAX, FP8_MAX)),
        "scales": row_scales(outputs, inputs**-0.5 / 270),
    }
    if variant.quantized_inputs:
        fields["input_scale"] = input_scale(FP8_MAX)
    return fields


FP8 = WeightFormat(
    name="fp8",
    record=Fp8Weight,
    fields=_fields,
    variants=[Variant(quantized_inputs=True), Variant(dynamic_inputs=True)],
)
