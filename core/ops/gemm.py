"""A projection, with the norm before it and the activation or residual after it."""

import math
from typing import Generic, Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.formats import DenseWeight, Weight, tensors_of
from core.ops.layer_ops import LayerOps, Norm, ReferenceLayerOps, optional_norm
from core.ops.matrix import MatrixRequest, W
from core.ops.request import finite, flag, positive, require_tensors

_FEW_ROWS = 32
_SLAB_VALUES = 2**22  # weights that the reference dequantizes at a time


@attrs.frozen(kw_only=True)
class GemmRequest(MatrixRequest["Gemm"]):
    """y = norm(x) @ weight.T, then either swiglu(y) or residual + alpha * (y + bias)."""

    op = "gemm"

    in_features: int = attrs.field(validator=positive)
    out_features: int = attrs.field(validator=positive)
    """Rows of the weight. With `swiglu` they are [gate | up], and the result is half as wide."""

    norm: Norm | None = attrs.field(default=None, validator=optional_norm)
    swiglu: bool = attrs.field(default=False, validator=flag)
    """Whether SwiGLU is applied to y + bias."""

    bias: bool = attrs.field(default=False, validator=flag)
    residual: bool = attrs.field(default=False, validator=flag)
    """Whether calls may pass a residual."""

    alpha: float = attrs.field(default=1.0, validator=finite)

    def __attrs_post_init__(self) -> None:
        self.require_valid_format(self.in_features)
        if self.swiglu and (self.residual or self.alpha != 1 or self.out_features % 2):
            raise ArchfitError("swiglu takes an even out_features, and neither residual nor alpha")

    @property
    def record_bytes(self) -> int:
        return self.nbytes(self.out_features, self.in_features)

    def plain(self) -> "GemmRequest":
        """The request for the matrix product alone."""
        return attrs.evolve(self, norm=None, swiglu=False, bias=False, residual=False, alpha=1.0)


@attrs.frozen(eq=False)
class GemmWeights(Generic[W]):
    weight: W
    norm: Tensor | None = None
    bias: Tensor | None = None

    def check(self, request: GemmRequest, device: torch.device) -> None:
        outputs, inputs = request.out_features, request.in_features
        request.require_weight("weight", self.weight, device, outputs, inputs)
        require_tensors(
            device,
            None,
            norm=(self.norm, (inputs,) if request.norm else None),
            bias=(self.bias, (outputs,) if request.bias else None),
        )

    def plain(self) -> "GemmWeights[W]":
        return GemmWeights(self.weight)


class Gemm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x is [rows, in_features]. Rows may be strided; no argument is changed."""


def wrap_gemm(plain: Gemm, request: GemmRequest, weights: GemmWeights[W], ops: LayerOps) -> Gemm:
    """Make the whole operation out of a backend that serves `request.plain()`."""
    norm, gain, bias, alpha = request.norm, weights.norm, weights.bias, request.alpha
    swiglu, shifts = request.swiglu, bias is not None or alpha != 1

    def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = plain(x if norm is None or gain is None else ops.norm(x, gain, norm))
        if shifts or residual is not None:
            y = ops.add(y, bias, alpha, residual)
        return ops.swiglu(y) if swiglu else y

    return gemm


def reference_gemm(
    request: GemmRequest, weights: GemmWeights[W], round_inputs: bool = False
) -> Gemm:
    def product(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(x, weights.weight, round_inputs)

    return wrap_gemm(product, request, weights, ReferenceLayerOps())


def linear(x: Tensor, weight: Weight, round_inputs: bool = False) -> Tensor:
    """x @ weight.T, for a weight that stays as it is stored."""
    if isinstance(weight, DenseWeight) and weight.values.dtype == x.dtype:
        return _product(x, weight.values)
    seen = weight.round_inputs(x) if round_inputs else x
    rows = next(len(tensor) for tensor in tensors_of(weight).values() if tensor.dim())
    out = x.new_empty((len(x), rows))
    step = max(1, _SLAB_VALUES // x.shape[1])
    for first in range(0, rows, step):
        slab = slice(first, first + step)
        out[:, slab] = _product(seen, weight.dequantize(slab).to(seen.dtype))
    return out


def linear_workspace(request: MatrixRequest, inputs: int) -> int:
    """Room to dequantize one slab, and to round the input if the request allows that."""
    slab = 0 if request.format == "dense" else 16 * _SLAB_VALUES
    return slab + 24 * request.max_rows * inputs * request.allows_rounding


def reference_gemm_workspace(request: GemmRequest) -> int:
    widest = max(request.in_features, request.out_features)
    return 8 * request.max_rows * widest + linear_workspace(request, request.in_features)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32 or len(x) > _FEW_ROWS:
        return F.linear(x, weight)
    # MKL may run a product of few rows on one thread, but it does parallelize a batched one.
    count = math.gcd(len(weight), 32)
    slabs = weight.view(count, -1, weight.shape[1]).mT
    return torch.bmm(x.expand(count, -1, -1), slabs).transpose(0, 1).flatten(1)
