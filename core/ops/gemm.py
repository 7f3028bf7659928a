"""A projection, with the norm before it and the activation or residual after it."""

import math
from typing import Protocol

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.ops.layer_ops import LayerOps, Norm
from core.ops.request import Request, positive
from core.ops.weights import DenseWeight, require_tensors

_FEW_ROWS = 32


@attrs.frozen(kw_only=True)
class GemmRequest(Request):
    """y = norm(x) @ weight.T, then either swiglu(y) or residual + alpha * (y + bias)."""

    op = "gemm"

    in_features: int = attrs.field(validator=positive)
    out_features: int = attrs.field(validator=positive)
    """Rows of the weight. With `swiglu` they are [gate | up], and the result is half as wide."""

    format: str = "dense"
    norm: Norm | None = None
    swiglu: bool = False
    """Applied to y + bias."""

    bias: bool = False
    residual: bool = False
    """Whether calls may pass one."""

    alpha: float = 1.0

    def __attrs_post_init__(self) -> None:
        if self.swiglu and (self.residual or self.alpha != 1 or self.out_features % 2):
            raise ArchfitError("swiglu takes an even out_features, and neither residual nor alpha")

    @property
    def weight_format(self) -> str:
        return self.format

    def plain(self) -> "GemmRequest":
        """The product alone."""
        return attrs.evolve(self, norm=None, swiglu=False, bias=False, residual=False, alpha=1.0)


@attrs.frozen(eq=False)
class GemmWeights:
    weight: DenseWeight
    norm: Tensor | None = None
    bias: Tensor | None = None

    def check(self, request: GemmRequest, device: torch.device) -> None:
        outputs, inputs = request.out_features, request.in_features
        require_tensors(device, request.dtype, weight=(self.weight.values, (outputs, inputs)))
        require_tensors(
            device,
            None,
            norm=(self.norm, (inputs,) if request.norm else None),
            bias=(self.bias, (outputs,) if request.bias else None),
        )

    def plain(self) -> "GemmWeights":
        return GemmWeights(self.weight)


class Gemm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x is [rows, in_features]. Rows may be strided; no argument is changed."""


def wrap_gemm(plain: Gemm, request: GemmRequest, weights: GemmWeights, ops: LayerOps) -> Gemm:
    """Make the whole operation out of a backend that serves `request.plain()`."""
    norm, gain, bias, alpha = request.norm, weights.norm, weights.bias, request.alpha
    swiglu, shifts = request.swiglu, bias is not None or alpha != 1

    def gemm(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = plain(x if norm is None or gain is None else ops.norm(x, gain, norm))
        if shifts or residual is not None:
            y = ops.add(y, bias, alpha, residual)
        return ops.swiglu(y) if swiglu else y

    return gemm


def reference_product(weights: GemmWeights) -> Gemm:
    values = weights.weight.values
    return lambda x, residual=None: linear(x, values)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    if not x.is_cpu or x.dtype != torch.float32 or len(x) > _FEW_ROWS:
        return F.linear(x, weight)
    # MKL can leave a product of few rows to one thread, but it does share out a batch of them.
    count = math.gcd(len(weight), 32)
    slabs = weight.view(count, -1, weight.shape[1]).mT
    return torch.bmm(x.expand(count, -1, -1), slabs).transpose(0, 1).flatten(1)
