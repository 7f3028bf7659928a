"""The small operations between the big ones. Core wraps them around a backend that is not fused."""

import reprlib
from typing import Literal, Protocol, get_args

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.ops.request import Request, finite, flag

Activation = Literal["silu", "gelu", "clamped", "relu2"]
"""What an MLP or an expert makes of its first projection, which is [gate | up] unless gateless.

silu     silu(gate) * up
gelu     gelu(gate) * up, in the tanh approximation
clamped  gate * sigmoid(1.702 * gate) * (up + 1), with gate at most 7 and up within +-7
relu2    relu(up)^2, which is gateless
"""

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702


def is_gated(activation: Activation) -> bool:
    return activation != "relu2"


def known_activation(_record: object, field: "attrs.Attribute[str]", value: object) -> None:
    if not isinstance(value, str) or value not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise ArchfitError(f"{field.name} must be one of {known}, not {reprlib.repr(value)}")


@attrs.frozen
class Norm:
    """RMS norm over the last axis: x / sqrt(mean(x^2) + eps) * (offset + weight)."""

    eps: float = attrs.field(validator=finite)
    offset: float = attrs.field(default=0.0, validator=finite)


def optional_norm(_record: object, field: "attrs.Attribute[Norm | None]", value: object) -> None:
    if not isinstance(value, Norm | None):
        raise ArchfitError(
            f"{field.name} must be None or a core.ops.Norm, such as Norm(eps=1e-6), "
            f"not {reprlib.repr(value)}"
        )


@attrs.frozen(kw_only=True)
class LayerOpsRequest(Request["LayerOps"]):
    """Its flags say which of the optional methods are called. Each is a feature of that name."""

    op = "layer_ops"

    activate: bool = attrs.field(default=False, validator=flag)
    norm_add: bool = attrs.field(default=False, validator=flag)
    softcap: bool = attrs.field(default=False, validator=flag)

    @property
    def features(self) -> frozenset[str]:
        needs = {"activate": self.activate, "norm_add": self.norm_add, "softcap": self.softcap}
        return frozenset(feature for feature, is_needed in needs.items() if is_needed)


def layer_ops_for(request: Request) -> LayerOpsRequest:
    """The request for the layer ops that run before and after another operation."""
    return LayerOpsRequest(dtype=request.dtype, max_rows=request.max_rows)


class LayerOps(Protocol):
    """Each method computes in float32, rounds once and returns a new, contiguous tensor.

    Inputs are [rows, width] or [rows, heads, width], with any strides but the last, which is 1.
    """

    def norm(self, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        """RMS norm. Like any weight, `weight` may be read before the previous kernel has ended."""

    def swiglu(self, x: Tensor) -> Tensor:
        """silu(gate) * up, where x is [rows, gate | up]."""

    def add(self, y: Tensor, bias: Tensor | None, alpha: float, residual: Tensor | None) -> Tensor:
        """residual + alpha * (y + bias), where y is [rows, width]."""

    def rotary(self, x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
        """With n frequencies, turn each head's pair (i, i + n) by position * frequencies[i]."""

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate). The gate's last axis may have length 1."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Optional. Any activation of x, which is [rows, width]."""

    def norm_add(
        self, y: Tensor, weight: Tensor, norm: Norm, residual: Tensor | None, alpha: float
    ) -> Tensor:
        """Optional. alpha * (residual + norm(y)), where y is [rows, width]."""

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        """Optional. cap * tanh(x / cap), where x is [rows, width]."""


class ReferenceLayerOps:
    def norm(self, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        return (wide * scale * (weight.float() + norm.offset)).to(x.dtype).contiguous()

    def swiglu(self, x: Tensor) -> Tensor:
        return self.activate(x, "silu")

    def add(self, y: Tensor, bias: Tensor | None, alpha: float, residual: Tensor | None) -> Tensor:
        total = (y.float() if bias is None else y.float() + bias) * alpha
        return (total if residual is None else total + residual).to(y.dtype)

    def rotary(self, x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        n = len(frequencies)
        low, high, rest = x.float().split([n, n, x.shape[-1] - 2 * n], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)

    def gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x.float() * torch.sigmoid(gate.float())).to(x.dtype).contiguous()

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "relu2":
            return x.float().relu().square().to(x.dtype).contiguous()
        gate, up = x.float().chunk(2, dim=-1)
        if activation == "clamped":
            gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
            return (gate * torch.sigmoid(CLAMP_SLOPE * gate) * (up + 1)).to(x.dtype)
        gate = F.gelu(gate, approximate="tanh") if activation == "gelu" else F.silu(gate)
        return (gate * up).to(x.dtype)

    def norm_add(
        self, y: Tensor, weight: Tensor, norm: Norm, residual: Tensor | None, alpha: float
    ) -> Tensor:
        normed = self.norm(y.float(), weight, norm)
        return (alpha * (normed if residual is None else normed + residual)).to(y.dtype)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return (x.float() / cap).tanh_().mul_(cap).to(x.dtype).contiguous()
