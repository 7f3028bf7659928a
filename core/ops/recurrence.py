"""Gated DeltaNet from the raw projections: convolution, gates, delta rule and gated norm."""

from typing import Protocol, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.ops.batch import Batch, Span
from core.ops.layer_ops import Norm, ReferenceLayerOps
from core.ops.request import Request, finite, positive, require_tensors

L2_EPS = 1e-6
"""The epsilon under the root of q's and k's L2 norm. It is fixed, and in no config."""


@attrs.frozen(kw_only=True)
class RecurrenceRequest(Request["Recurrence"]):
    op = "recurrence"

    key_heads: int = attrs.field(validator=positive)
    value_heads: int = attrs.field(validator=positive)
    """Value head h reads key head h // (value_heads / key_heads)."""

    key_dim: int = attrs.field(validator=positive)
    value_dim: int = attrs.field(validator=positive)
    conv_width: int = attrs.field(default=4, validator=positive)
    eps: float = attrs.field(default=1e-6, validator=finite)
    """The gated norm's epsilon."""

    def __attrs_post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ArchfitError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )

    @property
    def channels(self) -> int:
        """The width of [all q | all k | all v], which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def slot_bytes(self) -> int:
        conv = self.conv_width * self.channels * self.dtype.itemsize
        return conv + 4 * self.value_heads * self.value_dim * self.key_dim


@attrs.frozen(kw_only=True, eq=False)
class RecurrenceWeights:
    conv: Tensor
    """[channels, conv_width]. The last tap multiplies the current token."""

    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor

    def check(self, request: RecurrenceRequest, device: torch.device) -> None:
        require_tensors(
            device,
            None,
            conv=(self.conv, (request.channels, request.conv_width)),
            a_log=(self.a_log, (request.value_heads,)),
            dt_bias=(self.dt_bias, (request.value_heads,)),
            norm=(self.norm, (request.value_dim,)),
        )


@attrs.frozen(eq=False)
class RecurrentState:
    """Contiguous pools with one row per slot. A slot may hold anything until a sequence starts."""

    conv: Tensor
    """[slots, conv_width, channels]: a ring with position p's raw input at p % conv_width.

    A step reads the other conv_width - 1 places and writes its own, so the heads that share
    channels need not wait for each other, and nothing is shifted.
    """

    memory: Tensor
    """float32 [slots, value_heads, value_dim, key_dim]"""

    @classmethod
    def allocate(cls, request: RecurrenceRequest, slots: int, device: torch.device | str) -> Self:
        ring = (slots, request.conv_width, request.channels)
        memory = (slots, request.value_heads, request.value_dim, request.key_dim)
        return cls(
            torch.empty(ring, dtype=request.dtype, device=device),
            torch.empty(memory, dtype=torch.float32, device=device),
        )


class Recurrence(Protocol):
    def __call__(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        """qkv is [rows, channels], z [rows, value_heads * value_dim], b and a [rows, value_heads].

        Each is a view whose last stride is 1. The result is contiguous, shaped like z, and zero
        in padded rows.
        """


@attrs.frozen
class ReferenceRecurrence:
    """Runs the recurrence token by token, in float32."""

    request: RecurrenceRequest
    weights: RecurrenceWeights

    def __call__(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        request, weights = self.request, self.weights
        out = z.new_zeros(z.shape)
        for span, rows in batch.real_spans():
            q, k, v = self._heads(self._convolve(qkv[rows], state.conv[span.slot], span))
            rate = weights.a_log.float().exp() * F.softplus(a[rows].float() + weights.dt_bias)
            decay, beta = torch.exp(-rate), torch.sigmoid(b[rows].float())

            memory = state.memory[span.slot]
            if span.start == 0:
                memory.zero_()
            read = torch.empty_like(v)
            for t in range(span.count):
                memory *= decay[t, :, None, None]
                surprise = v[t] - (memory @ k[t, :, :, None])[..., 0]
                memory.addcmul_((beta[t, :, None] * surprise)[..., None], k[t, :, None, :])
                read[t] = (memory @ q[t, :, :, None])[..., 0]

            normed = ReferenceLayerOps().norm(read, weights.norm, Norm(request.eps))
            out[rows] = normed.flatten(1) * F.silu(z[rows].float())
        return out

    def _convolve(self, x: Tensor, ring: Tensor, span: Span) -> Tensor:
        """Apply the causal depthwise convolution and its SiLU, and update the ring."""
        width, end = self.request.conv_width, span.start + span.count
        before = range(span.start - width + 1, span.start)
        past = [ring[p % width] if p >= 0 else torch.zeros_like(x[0]) for p in before]
        inputs = torch.vstack([*past, x]).float()
        for p in range(max(span.start, end - width), end):
            ring[p % width] = x[p - span.start]
        return F.silu((inputs.unfold(0, width, 1) * self.weights.conv.float()).sum(-1))

    def _heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Normalized q and k, and v, each as [tokens, value_heads, width]."""
        request = self.request
        qk, v = mixed.tensor_split([2 * request.key_heads * request.key_dim], dim=1)
        qk = qk.unflatten(1, (2, request.key_heads, request.key_dim))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
        q, k = qk.repeat_interleave(request.value_heads // request.key_heads, dim=2).unbind(1)
        return q * request.key_dim**-0.5, k, v.unflatten(1, (request.value_heads, -1))


def reference_recurrence_workspace(request: RecurrenceRequest) -> int:
    """Room for the convolution's unfolded inputs in float32, which outweigh every later stage."""
    return 4 * request.max_rows * request.channels * (request.conv_width + 3)
