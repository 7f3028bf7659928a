"""Gated DeltaNet or Mamba-2 from the raw projections: convolution, recurrence and gated norm."""

from typing import Any, Protocol, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.ops.batch import Batch, Span
from core.ops.layer_ops import Norm, ReferenceLayerOps
from core.ops.request import Request, finite, flag, positive, require_tensors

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

    mamba2: bool = attrs.field(default=False, validator=flag)
    """Whether the rule is Mamba-2's, and not the gated delta rule.

    Mamba-2 is linear attention too: C is the query, B the key and x the value. So its groups are
    the key heads, and its state size is `key_dim`.
    """

    def __attrs_post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ArchfitError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )

    @property
    def features(self) -> frozenset[str]:
        return frozenset(["mamba2"] if self.mamba2 else [])

    @property
    def channels(self) -> int:
        """The width that the convolution runs over: [q | k | v], or Mamba-2's [x | B | C]."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def norm_width(self) -> int:
        """The length of the norm's weight. The delta rule's heads all share one."""
        return self.value_dim * (self.value_heads if self.mamba2 else 1)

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
    conv_bias: Tensor | None = None
    skip: Tensor | None = None
    """Only Mamba-2 has these two. `skip` is its D, in float32 [value_heads]."""

    def check(self, request: RecurrenceRequest, device: torch.device) -> None:
        require_tensors(
            device,
            None,
            conv=(self.conv, (request.channels, request.conv_width)),
            a_log=(self.a_log, (request.value_heads,)),
            dt_bias=(self.dt_bias, (request.value_heads,)),
            norm=(self.norm, (request.norm_width,)),
            conv_bias=(self.conv_bias, (request.channels,) if request.mamba2 else None),
        )
        heads = (request.value_heads,) if request.mamba2 else None
        require_tensors(device, torch.float32, skip=(self.skip, heads))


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
        self, qkv: Tensor, z: Tensor, b: Any, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        """qkv is [rows, channels], z [rows, value_heads * value_dim], b and a [rows, value_heads].

        Each is a view whose last stride is 1. The result is contiguous, shaped like z, and zero
        in padded rows. For Mamba-2, a is the raw dt and b is None. b's type is left open, since a
        backend sees only one of the two.
        """


@attrs.frozen
class ReferenceRecurrence:
    """Runs the recurrence token by token, in float32."""

    request: RecurrenceRequest
    weights: RecurrenceWeights

    def __call__(
        self, qkv: Tensor, z: Tensor, b: Any, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        out = z.new_zeros(z.shape)
        for span, rows in batch.real_spans():
            mixed = self._convolve(qkv[rows], state.conv[span.slot], span)
            dt = F.softplus(a[rows].float() + self.weights.dt_bias)
            decay = torch.exp(-self.weights.a_log.float().exp() * dt)
            gate, memory = F.silu(z[rows].float()), state.memory[span.slot]
            if span.start == 0:
                memory.zero_()
            if self.request.mamba2:
                out[rows] = self._mamba2(mixed, gate, dt, decay, memory)
            else:
                out[rows] = self._delta_rule(mixed, gate, b[rows].float().sigmoid(), decay, memory)
        return out

    def _delta_rule(
        self, mixed: Tensor, gate: Tensor, beta: Tensor, decay: Tensor, memory: Tensor
    ) -> Tensor:
        request = self.request
        qk, v = mixed.tensor_split([2 * request.key_heads * request.key_dim], dim=1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, True) + L2_EPS) for x in self._key_heads(qk))
        q, v = q * request.key_dim**-0.5, v.unflatten(1, (request.value_heads, -1))
        read = torch.empty_like(v)
        for t in range(len(mixed)):
            memory *= decay[t, :, None, None]
            surprise = v[t] - (memory @ k[t, :, :, None])[..., 0]
            memory.addcmul_((beta[t, :, None] * surprise)[..., None], k[t, :, None, :])
            read[t] = (memory @ q[t, :, :, None])[..., 0]
        normed = ReferenceLayerOps().norm(read, self.weights.norm, Norm(request.eps))
        return normed.flatten(1) * gate

    def _mamba2(
        self, mixed: Tensor, gate: Tensor, dt: Tensor, decay: Tensor, memory: Tensor
    ) -> Tensor:
        """Unlike the delta rule's, its gate comes before the norm, which spans a group's heads."""
        request, weights = self.request, self.weights
        assert weights.skip is not None
        x, bc = mixed.tensor_split([request.value_heads * request.value_dim], dim=1)
        x, (b, c) = x.unflatten(1, (request.value_heads, -1)), self._key_heads(bc)
        read = weights.skip[:, None] * x
        for t in range(len(mixed)):
            memory *= decay[t, :, None, None]
            memory.addcmul_((dt[t, :, None] * x[t])[..., None], b[t, :, None, :])
            read[t] += (memory @ c[t, :, :, None])[..., 0]
        groups = (read.flatten(1) * gate).unflatten(1, (request.key_heads, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=request.eps).flatten(1) * weights.norm

    def _convolve(self, x: Tensor, ring: Tensor, span: Span) -> Tensor:
        """Apply the causal depthwise convolution and its SiLU, and update the ring."""
        width, end = self.request.conv_width, span.start + span.count
        before = range(span.start - width + 1, span.start)
        past = [ring[p % width] if p >= 0 else torch.zeros_like(x[0]) for p in before]
        inputs = torch.vstack([*past, x]).float()
        for p in range(max(span.start, end - width), end):
            ring[p % width] = x[p - span.start]
        mixed = (inputs.unfold(0, width, 1) * self.weights.conv.float()).sum(-1)
        return F.silu(mixed if self.weights.conv_bias is None else mixed + self.weights.conv_bias)

    def _key_heads(self, both: Tensor) -> tuple[Tensor, ...]:
        """Split [q | k] or [B | C], and repeat each to [tokens, value_heads, key_dim]."""
        request = self.request
        both = both.unflatten(1, (2, request.key_heads, request.key_dim))
        return both.repeat_interleave(request.value_heads // request.key_heads, dim=2).unbind(1)


def reference_recurrence_workspace(request: RecurrenceRequest) -> int:
    """Room for the convolution's unfolded inputs, or for q and k by value head, in float32."""
    unfolded = request.channels * (request.conv_width + 3)
    by_head = request.value_heads * (5 * request.key_dim + 6 * request.value_dim)
    return 4 * request.max_rows * max(unfolded, request.channels + by_head)
