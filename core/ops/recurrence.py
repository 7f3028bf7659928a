"""Gated DeltaNet or Mamba-2 from the raw projections: convolution, recurrence and gated norm."""

from typing import Any, Protocol, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError
from core.ops.batch import Batch, Span
from core.ops.layer_ops import Norm, ReferenceLayerOps
from core.ops.request import Request, finite, flag, positive, require_tensors, rows_with_drafts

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

    draft_rows: int = attrs.field(default=0, validator=rows_with_drafts)
    """If not 0, calls may bring batches that verify drafts, with up to so many rows a sequence.

    Such a call does not yet know which of its rows will be kept. See `Updates`.
    """

    def __attrs_post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ArchfitError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly"
            )

    @property
    def features(self) -> frozenset[str]:
        needs = {"mamba2": self.mamba2, "draft_rows": self.draft_rows != 0}
        return frozenset(feature for feature, is_needed in needs.items() if is_needed)

    @property
    def ring_length(self) -> int:
        """How many inputs the convolution keeps. Drafts go beside those that are still needed."""
        return self.conv_width + max(0, self.draft_rows - 1)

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
        conv = self.ring_length * self.channels * self.dtype.itemsize
        return conv + 4 * self.value_heads * self.value_dim * self.key_dim

    @property
    def update_bytes(self) -> int:
        """The size of one sequence's `Updates`."""
        return 4 * self.value_heads * self.draft_rows * (self.key_dim + self.value_dim + 1)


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
class Updates:
    """What the rows of a batch with drafts would do to the memory, which is how they roll back.

    Under either rule, a token turns a head's memory into decay * memory + outer(value, key). A call
    with drafts records that for each of its rows, and applies none of them. The caller then sets
    `kept`. The next call with drafts first applies so many, if it has the same sequences in the
    same places. Before any other use of their slots, the caller has `commit` apply them.

    All are contiguous, and sequence i of the batch has row i of each. Whatever lies beyond its
    `kept` may be anything, NaN included.
    """

    keys: Tensor
    """float32 [sequences, value_heads, draft_rows, key_dim]"""

    values: Tensor
    """float32 [sequences, value_heads, draft_rows, value_dim]"""

    decays: Tensor
    """float32 [sequences, value_heads, draft_rows]"""

    kept: Tensor
    """int32 [sequences], which backends only read. It is final when the batch's tensors are."""

    @classmethod
    def allocate(cls, request: RecurrenceRequest, kept: Tensor) -> Self:
        """The layers of a model can share one `kept`."""
        rows = (len(kept), request.value_heads, request.draft_rows)
        shapes = ((*rows, request.key_dim), (*rows, request.value_dim), rows)
        keys, values, decays = (kept.new_empty(shape, dtype=torch.float32) for shape in shapes)
        return cls(keys, values, decays, kept)


@attrs.frozen(eq=False)
class RecurrentState:
    """Contiguous pools with one row per slot. A slot may hold anything until a sequence starts."""

    conv: Tensor
    """[slots, ring_length, channels]: a ring with position p's raw input at p % ring_length.

    A step reads the conv_width - 1 inputs before its own. It writes its last conv_width, or with
    drafts all of them. A decode or a draft never lands on a place that its step reads, so the heads
    that share channels need not wait for each other, and nothing is shifted or rolled back.
    """

    memory: Tensor
    """float32 [slots, value_heads, value_dim, key_dim]"""

    updates: Updates | None = None
    """Only batches that verify drafts use them."""

    @classmethod
    def allocate(cls, request: RecurrenceRequest, slots: int, device: torch.device | str) -> Self:
        ring = (slots, request.ring_length, request.channels)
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

    def commit(self, state: RecurrentState, batch: Batch) -> None:
        """Optional, for `draft_rows`. Apply the kept updates of the call that had this batch."""


@attrs.frozen
class ReferenceRecurrence:
    """Runs the recurrence token by token, in float32."""

    request: RecurrenceRequest
    weights: RecurrenceWeights

    def __call__(
        self, qkv: Tensor, z: Tensor, b: Any, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        if batch.draft_rows:
            self.commit(state, batch)
        out = z.new_zeros(z.shape)
        for span, rows in batch.real_spans():
            mixed = self._convolve(qkv[rows], state.conv[span.slot], span, batch.draft_rows)
            dt = F.softplus(a[rows].float() + self.weights.dt_bias)
            decays = torch.exp(-self.weights.a_log.float().exp() * dt)
            gate, memory = F.silu(z[rows].float()), state.memory[span.slot]
            if span.start == 0:
                memory.zero_()
            if batch.draft_rows:
                memory = memory.clone()
            if self.request.mamba2:
                out[rows], keys, values = self._mamba2(mixed, gate, dt, decays, memory)
            else:
                beta = b[rows].float().sigmoid()
                out[rows], keys, values = self._delta_rule(mixed, gate, beta, decays, memory)
            if batch.draft_rows and (updates := state.updates):
                place = (rows.start // span.count, slice(None), slice(span.count))
                updates.keys[place] = keys.transpose(0, 1)
                updates.values[place] = values.transpose(0, 1)
                updates.decays[place] = decays.T
        return out

    def commit(self, state: RecurrentState, batch: Batch) -> None:
        updates = state.updates
        assert updates is not None
        for span, rows in batch.real_spans():
            memory, sequence = state.memory[span.slot], rows.start // span.count
            for row in range(updates.kept[sequence]):
                place = (sequence, slice(None), row)
                memory *= updates.decays[place][:, None, None]
                memory.addcmul_(updates.values[place][..., None], updates.keys[place][:, None])

    def _delta_rule(
        self, mixed: Tensor, gate: Tensor, beta: Tensor, decay: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the result, and the key and the value of each token's update."""
        request = self.request
        qk, v = mixed.tensor_split([2 * request.key_heads * request.key_dim], dim=1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, True) + L2_EPS) for x in self._key_heads(qk))
        q, v = q * request.key_dim**-0.5, v.unflatten(1, (request.value_heads, -1))
        read = torch.empty_like(v)
        for t in range(len(mixed)):
            memory *= decay[t, :, None, None]
            v[t] = beta[t, :, None] * (v[t] - (memory @ k[t, :, :, None])[..., 0])
            memory.addcmul_(v[t, ..., None], k[t, :, None, :])
            read[t] = (memory @ q[t, :, :, None])[..., 0]
        normed = ReferenceLayerOps().norm(read, self.weights.norm, Norm(request.eps))
        return normed.flatten(1) * gate, k, v

    def _mamba2(
        self, mixed: Tensor, gate: Tensor, dt: Tensor, decay: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Unlike the delta rule's, its gate comes before the norm, which spans a group's heads."""
        request, weights = self.request, self.weights
        assert weights.skip is not None
        x, bc = mixed.tensor_split([request.value_heads * request.value_dim], dim=1)
        x, (b, c) = x.unflatten(1, (request.value_heads, -1)), self._key_heads(bc)
        read, written = weights.skip[:, None] * x, dt[..., None] * x
        for t in range(len(mixed)):
            memory *= decay[t, :, None, None]
            memory.addcmul_(written[t, ..., None], b[t, :, None, :])
            read[t] += (memory @ c[t, :, :, None])[..., 0]
        groups = (read.flatten(1) * gate).unflatten(1, (request.key_heads, -1))
        normed = F.rms_norm(groups, groups.shape[-1:], eps=request.eps)
        return normed.flatten(1) * weights.norm, b, written

    def _convolve(self, x: Tensor, ring: Tensor, span: Span, draft_rows: int) -> Tensor:
        """Apply the causal depthwise convolution and its SiLU, and update the ring."""
        width, end = self.request.conv_width, span.start + span.count
        before = range(span.start - width + 1, span.start)
        past = [ring[p % len(ring)] if p >= 0 else torch.zeros_like(x[0]) for p in before]
        inputs = torch.vstack([*past, x]).float()
        for p in range(max(span.start, end - (draft_rows or width)), end):
            ring[p % len(ring)] = x[p - span.start]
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
