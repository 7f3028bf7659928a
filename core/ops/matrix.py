"""Requests with weight matrices, and which tensors a matrix has in each format."""

import math

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.ops.request import Request, flag, positive
from core.ops.weights import (
    NVFP4_BLOCK,
    DenseWeight,
    Fp8Weight,
    Int4Weight,
    Nvfp4Weight,
    Weight,
    require_tensors,
)

RECORDS: dict[str, type[Weight]] = {
    "dense": DenseWeight,
    "fp8": Fp8Weight,
    "int4": Int4Weight,
    "nvfp4": Nvfp4Weight,
}


@attrs.frozen
class Field:
    """One tensor of a weight record."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    typical: tuple[float, float]
    """Values drawn evenly from this range make a matrix that keeps its input's scale."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def random(self, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        low, high = self.typical
        drawn = torch.float16 if self.dtype == torch.float8_e4m3fn else self.dtype
        tensor = torch.empty(self.shape, dtype=drawn, device=device)
        if not drawn.is_floating_point:
            return tensor.random_(int(low), int(high) + 1, generator=generator)
        return tensor.uniform_(low, high, generator=generator).to(self.dtype)


@attrs.frozen(kw_only=True)
class MatrixRequest(Request):
    format: str = "dense"
    group_size: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(positive)
    )
    """For int4: the inputs that share a scale. None is a whole row."""

    zero_points: bool = attrs.field(default=False, validator=flag)
    """For int4: whether each group has its own."""

    quantized_inputs: bool = attrs.field(default=False, validator=flag)
    """For fp8 and nvfp4: the weights have an input scale, so a backend may quantize its input."""

    @property
    def weight_format(self) -> str:
        return self.format

    def fields(self, *shape: int) -> dict[str, Field]:
        """The record's tensors for a matrix [outputs, inputs] or a bank of them."""
        *rows, inputs = shape
        gain, f8, f32 = inputs**-0.5, torch.float8_e4m3fn, torch.float32

        def per(size: int, dtype: torch.dtype, low: float, high: float) -> Field:
            return Field((*rows, inputs // size), dtype, (low, high))

        def per_row(typical: float) -> Field:
            return Field(tuple(rows), f32, (typical / 2, 1.5 * typical))

        match self.format:
            case "dense":
                fields = {"values": per(1, self.dtype, -1.7 * gain, 1.7 * gain)}
            case "fp8":
                fields = {"values": per(1, f8, -448, 448), "scales": per_row(gain / 270)}
            case "int4":
                group = self.group_size or inputs
                fields = {
                    "codes": per(2, torch.uint8, 0, 255),
                    "scales": per(group, self.dtype, gain / 12, gain / 4),
                }
                if self.zero_points:
                    fields["zeros"] = per(group, torch.uint8, 0, 15)
            case "nvfp4":
                fields = {
                    "codes": per(2, torch.uint8, 0, 255),
                    "block_scales": per(NVFP4_BLOCK, f8, 32, 448),
                    "scales": per_row(gain / 800),
                }
            case other:
                raise ArchfitError(f"the weight formats are {', '.join(RECORDS)}, not {other!r}")
        if self.quantized_inputs:
            step = 16 / (448 if self.format == "fp8" else 6 * 448)
            fields["input_scale"] = Field(tuple(rows[:-1]), f32, (step, 2 * step))
        return fields

    def require_whole_groups(self, inputs: int) -> None:
        """Called once the fields are set, for each matrix."""
        if (self.group_size or self.zero_points) and self.format != "int4":
            raise ArchfitError(f"group_size and zero_points are for int4, not for {self.format}")
        if self.quantized_inputs and self.format not in ("fp8", "nvfp4"):
            raise ArchfitError(f"quantized_inputs is for fp8 and nvfp4, not for {self.format}")
        size = {"int4": math.lcm(self.group_size or 2, 2), "nvfp4": NVFP4_BLOCK}.get(self.format, 1)
        if inputs % size:
            raise ArchfitError(f"{inputs} inputs are not whole {self.format} groups of {size}")

    def require_weight(self, name: str, weight: Weight, device: torch.device, *shape: int) -> None:
        """Refuse a record that is not the matrix or bank of that shape."""
        fields, record = self.fields(*shape), RECORDS[self.format]
        if not isinstance(weight, record):
            found = type(weight).__name__
            raise ArchfitError(f"the request calls for {name} as a {record.__name__}, not {found}")
        for key, tensor in attrs.asdict(weight, recurse=False).items():
            field = fields.get(key)
            expected = {f"{name}.{key}": (tensor, field.shape if field else None)}
            require_tensors(device, field.dtype if field else None, **expected)
