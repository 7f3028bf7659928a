"""Weight matrices as backends receive them: one record per format, whoever wrote the file.

Shapes are those of one matrix. In a bank, every tensor has the expert as a first axis.
"""

import attrs
import torch
from torch import Tensor
from typing_extensions import TypeVar

from core.errors import ArchfitError

NVFP4_BLOCK = 16

_FP8_MAX, _FP4_MAX = 448.0, 6.0


@attrs.frozen(eq=False)
class DenseWeight:
    """Format "dense": unquantized values in the request's dtype."""

    values: Tensor
    """[outputs, inputs]"""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        """Those rows of the matrix in float32, as in every format."""
        return self.values[..., rows, :].float()


@attrs.frozen(kw_only=True, eq=False)
class Fp8Weight:
    """Format "fp8": values * scales."""

    values: Tensor
    """float8_e4m3fn [outputs, inputs]"""

    scales: Tensor
    """float32 [outputs], so that fused projections each keep their own."""

    input_scale: Tensor | None = None
    """float32 [], if the request has `quantized_inputs`."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        return self.values[..., rows, :].float() * self.scales[..., rows, None]

    def round_inputs(self, x: Tensor) -> Tensor:
        """x in float32, as a backend that quantizes its inputs sees it."""
        assert self.input_scale is not None
        return _round_to_fp8(_divide(x.float(), self.input_scale)) * self.input_scale


@attrs.frozen(kw_only=True, eq=False)
class Int4Weight:
    """Format "int4": (codes - zeros) * scales, with a zero and a scale per group of inputs."""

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


@attrs.frozen(kw_only=True, eq=False)
class Nvfp4Weight:
    """Format "nvfp4": codes * (block_scales * scales), with a block scale per 16 inputs."""

    codes: Tensor
    """uint8 [outputs, inputs / 2]: two E2M1 values, the even input in the low bits."""

    block_scales: Tensor
    """float8_e4m3fn [outputs, inputs / 16]"""

    scales: Tensor
    """float32 [outputs]: the global scale, so that fused projections each keep their own."""

    input_scale: Tensor | None = None
    """float32 [], if the request has `quantized_inputs`."""

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        # An E2M1 value's bits, at their places in a float16, are that value times 2^-14.
        codes = nibbles(self.codes[..., rows, :]).short()
        values = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(2**14)
        scales = self.block_scales[..., rows, :].float() * self.scales[..., rows, None]
        return torch.unflatten(values, -1, (-1, NVFP4_BLOCK)).mul_(scales[..., None]).flatten(-2)

    def round_inputs(self, x: Tensor) -> Tensor:
        """x in float32, as a backend that quantizes its inputs sees it."""
        assert self.input_scale is not None
        blocks = x.float().unflatten(-1, (-1, NVFP4_BLOCK))
        peaks = blocks.abs().amax(-1, keepdim=True)
        # By a tensor, since CUDA would multiply by a scalar's inverse.
        steps = peaks / torch.full_like(peaks, _FP4_MAX)
        scales = _round_to_fp8(_divide(steps, self.input_scale)) * self.input_scale
        values = _divide(blocks, scales).clamp(-_FP4_MAX, _FP4_MAX)
        spacing = 0.5 + 0.5 * (values.abs() >= 2) + 1.0 * (values.abs() >= 4)
        return ((values / spacing).round() * spacing * scales).flatten(-2)  # ties to even


Weight = DenseWeight | Fp8Weight | Int4Weight | Nvfp4Weight
W = TypeVar("W", bound=Weight, covariant=True, default=DenseWeight)


def nibbles(packed: Tensor) -> Tensor:
    """Each byte of the last axis as two, the low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def tensors_of(weight: Weight) -> dict[str, Tensor]:
    return attrs.asdict(weight, recurse=False, filter=lambda _, value: value is not None)


def _round_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float()


def _divide(x: Tensor, scale: Tensor) -> Tensor:
    """A scale of 0, as an empty block or an uncalibrated expert has, gives 0."""
    return torch.where(scale > 0, x / scale, 0)


def require_tensors(
    device: torch.device,
    dtype: torch.dtype | None,
    **expected: tuple[Tensor | None, tuple[int, ...] | None],
) -> None:
    """Refuse weights that are not what their request describes, as a kernel would misread them.

    Each keyword pairs a tensor with its shape, where None means that there should be none.
    Without a `dtype`, any will do.
    """
    for name, (tensor, shape) in expected.items():
        found = None if tensor is None else tuple(tensor.shape)
        if found != shape:
            raise ArchfitError(f"the request calls for {name} of shape {shape}, not {found}")
        if tensor is None:
            continue
        if tensor.device != device:
            raise ArchfitError(f"{name} is on {tensor.device}, but the selection is for {device}")
        if dtype not in (None, tensor.dtype):
            raise ArchfitError(f"the request calls for {name} in {dtype}, not {tensor.dtype}")
        if not tensor.is_contiguous():
            raise ArchfitError(f"{name} must be contiguous")
