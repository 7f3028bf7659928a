"""Causal grouped-query attention over a paged cache, from the raw projections."""

import math
from numbers import Real
from typing import Protocol, Self

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from core.errors import ArchfitError, require_count
from core.formats.fp8 import FP8_MAX
from core.ops.batch import Batch
from core.ops.layer_ops import LayerOps, Norm, ReferenceLayerOps, optional_norm
from core.ops.request import (
    Request,
    finite,
    flag,
    positive,
    require_tensors,
    rows_with_drafts,
    whole,
)

HADAMARD_SIZE = 8

_QUERY_BLOCK = 256  # queries that the reference scores at a time, which bounds its memory


@attrs.frozen(kw_only=True)
class AttentionRequest(Request["Attention"]):
    """Norm and rotate q and k, append k and v to the cache, attend, then gate the result."""

    op = "attention"

    heads: int = attrs.field(validator=positive)
    kv_heads: int = attrs.field(validator=positive)
    head_dim: int = attrs.field(validator=positive)
    scale: float = attrs.field(validator=finite)
    qk_norm: Norm | None = attrs.field(default=None, validator=optional_norm)
    rotary_dim: int = attrs.field(default=0, validator=whole)
    """How many of each head's leading values are rotated."""

    rotary_scale: float = attrs.field(default=1.0, validator=finite)
    """What the rotated values of q and k are multiplied by, as YaRN's attention factor is."""

    gated: bool = attrs.field(default=False, validator=flag)
    page_size: int = attrs.field(default=16, validator=positive)
    max_context: int = attrs.field(default=4096, validator=positive)
    window: int | None = attrs.field(default=None, validator=attrs.validators.optional(positive))
    """How many tokens each one attends to: itself and those just before it. None is all of them.

    Cached tokens that no token of a step attends to may hold anything, NaN included. A page of
    only such tokens may be -1 in the block table.
    """

    kv_fp8: bool = attrs.field(default=False, validator=flag)
    """Whether the cache holds e4m3: keys and values divided by their scales, and saturated.

    A step attends to its own tokens as the cache holds them.
    """

    hadamard: bool = attrs.field(default=False, validator=flag)
    """Whether every eight values of q and k are then multiplied by Sylvester's Hadamard matrix.

    k is also divided by 8, so no score changes and no key grows. But a key's few large values are
    spread out, and an FP8 cache then loses much less.
    """

    sinks: bool = attrs.field(default=False, validator=flag)
    """Whether each head has a logit that joins its softmax unscaled, and has no value."""

    v_norm: Norm | None = attrs.field(default=None, validator=optional_norm)
    """An RMS norm without a weight, of each head of v before it is cached. Only `eps` counts."""

    query_growth: float = attrs.field(default=0.0, validator=finite)
    query_period: int = attrs.field(default=1, validator=positive)
    """q is multiplied by 1 + query_growth * ln(1 + position // query_period)."""

    draft_rows: int = attrs.field(default=0, validator=rows_with_drafts)
    """If not 0, calls may bring batches that verify drafts, with up to so many rows a sequence.

    The result is that of any other batch. But it may have padding, and is captured in graphs.
    """

    @scale.default
    def _inverse_root(self) -> float:
        return float(require_count("head_dim", self.head_dim) ** -0.5)

    def __attrs_post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ArchfitError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.rotary_dim % 2 or not 0 <= self.rotary_dim <= self.head_dim:
            raise ArchfitError(f"cannot rotate {self.rotary_dim} of {self.head_dim} head values")
        if self.hadamard and self.head_dim % HADAMARD_SIZE:
            raise ArchfitError(f"hadamard needs a multiple of 8 head values, not {self.head_dim}")

    @property
    def features(self) -> frozenset[str]:
        """A window that holds the whole context changes nothing, so any backend may ignore it."""
        slides = self.window is not None and self.window < self.max_context
        needs = {
            "window": slides,
            "kv_fp8": self.kv_fp8,
            "hadamard": self.hadamard,
            "rotary_scale": self.rotary_scale != 1,
            "sinks": self.sinks,
            "v_norm": self.v_norm is not None,
            "query_growth": self.query_growth != 0,
            "draft_rows": self.draft_rows != 0,
        }
        return frozenset(feature for feature, is_needed in needs.items() if is_needed)

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.kv_fp8 else self.dtype

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * self.page_size * self.head_dim * self.kv_dtype.itemsize

    def with_fp8_kv(self) -> "AttentionRequest":
        """The request as `kv_dtype="fp8"` makes it."""
        return attrs.evolve(self, kv_fp8=True, hadamard=self.head_dim % HADAMARD_SIZE == 0)

    def plain(self) -> "AttentionRequest":
        """The request for the cache write and the attention alone."""
        return attrs.evolve(
            self,
            qk_norm=None,
            v_norm=None,
            rotary_dim=0,
            rotary_scale=1.0,
            query_growth=0.0,
            query_period=1,
            hadamard=False,
            gated=False,
        )


@attrs.frozen(kw_only=True, eq=False)
class AttentionWeights:
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    frequencies: Tensor | None = None
    """float32 [rotary_dim / 2], in radians per position, with any rope scaling applied."""

    k_scale: float = 1.0
    v_scale: float = 1.0
    """With `kv_fp8`, a key is `k_scale` times what the cache holds, and a value likewise."""

    sinks: Tensor | None = None
    """float32 [heads]"""

    def check(self, request: AttentionRequest, device: torch.device) -> None:
        for name, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
                raise ArchfitError(f"{name} must be a positive, finite number, not {scale!r}")
        gain = (request.head_dim,) if request.qk_norm else None
        pairs = (request.rotary_dim // 2,) if request.rotary_dim else None
        require_tensors(device, None, q_norm=(self.q_norm, gain), k_norm=(self.k_norm, gain))
        sinks = (self.sinks, (request.heads,) if request.sinks else None)
        require_tensors(device, torch.float32, frequencies=(self.frequencies, pairs), sinks=sinks)

    def plain(self) -> "AttentionWeights":
        return AttentionWeights(k_scale=self.k_scale, v_scale=self.v_scale, sinks=self.sinks)


@attrs.frozen(eq=False)
class KVCache:
    """Two contiguous tensors [pages, kv_heads, page_size, head_dim], in the request's `kv_dtype`.

    Positions that no token was written to may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor

    @classmethod
    def allocate(cls, request: AttentionRequest, pages: int, device: torch.device | str) -> Self:
        shape = (2, pages, request.kv_heads, request.page_size, request.head_dim)
        return cls(*torch.empty(shape, dtype=request.kv_dtype, device=device))


class Attention(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, cache: KVCache, batch: Batch
    ) -> Tensor:
        """q and gate are [rows, heads, head_dim]; k and v are [rows, kv_heads, head_dim].

        Each is a view whose last stride is 1, and k and v may be the same one. The result is
        contiguous, shaped like q, and zero in padded rows.
        """


def wrap_attention(
    plain: Attention, request: AttentionRequest, weights: AttentionWeights, ops: LayerOps
) -> Attention:
    """Make the whole operation out of a backend that serves `request.plain()`."""

    def prepare(x: Tensor, gain: Tensor | None, batch: Batch) -> Tensor:
        if request.qk_norm is not None and gain is not None:
            x = ops.norm(x, gain, request.qk_norm)
        if weights.frequencies is not None:
            x = ops.rotary(x, batch.positions, weights.frequencies)
            if request.rotary_scale != 1:
                x[..., : request.rotary_dim] *= request.rotary_scale
        return x

    def attention(
        q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, cache: KVCache, batch: Batch
    ) -> Tensor:
        q, k = prepare(q, weights.q_norm, batch), prepare(k, weights.k_norm, batch)
        if request.v_norm:
            v = F.rms_norm(v.float(), v.shape[-1:], eps=request.v_norm.eps).to(v.dtype)
        if request.query_growth:
            periods = batch.positions.clamp(min=0) // request.query_period
            q = (q * (1 + request.query_growth * periods.log1p())[:, None, None]).to(q.dtype)
        if request.hadamard:
            q, k = (
                _hadamard(q.float()).to(q.dtype),
                _hadamard(k.float() / HADAMARD_SIZE).to(k.dtype),
            )
        out = plain(q, k, v, None, cache, batch)
        return out if gate is None else ops.gate(out, gate)

    return attention


def _hadamard(x: Tensor) -> Tensor:
    for distance in (1, 2, 4):
        first, second = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x


@attrs.frozen
class ReferenceAttention:
    """Serves `request.plain()`, one sequence at a time."""

    request: AttentionRequest
    weights: AttentionWeights = attrs.field(factory=AttentionWeights)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, cache: KVCache, batch: Batch
    ) -> Tensor:
        size, k_scale, v_scale = self.request.page_size, self.weights.k_scale, self.weights.v_scale
        if self.request.kv_fp8:
            stored = cache.keys.dtype  # The kit widens a cache to float32.
            k, v = to_e4m3(k.float() / k_scale).to(stored), to_e4m3(v.float() / v_scale).to(stored)
        out = q.new_zeros(q.shape)
        for span, rows in batch.real_spans():
            end = span.start + span.count
            pages = torch.tensor(span.pages[: -(-end // size)], device=q.device)
            new = torch.arange(span.start, end, device=q.device)
            place = (pages[new // size], slice(None), new % size)
            cache.keys[place], cache.values[place] = k[rows], v[rows]
            window = self.request.window or end
            seen = torch.arange(max(0, span.start + 1 - window), end, device=q.device)
            keys, values = (
                pool[pages[seen // size], :, seen % size].transpose(0, 1)[None].float()
                for pool in (cache.keys, cache.values)
            )
            if self.request.kv_fp8:
                keys, values = keys * k_scale, values * v_scale
            # A mask does not hide a NaN, so such drafts are kept out of earlier rows' products.
            is_tainted = (
                batch.draft_rows and not (k[rows].float() + v[rows].float()).isfinite().all()
            )
            block = 1 if is_tainted else _QUERY_BLOCK
            for first in range(0, span.count, block):
                result, queries = (x[rows][first : first + block] for x in (out, q))
                past = slice(len(seen) - span.count + first + block)
                distances = new[first : first + block, None] - seen[past]
                visible = (distances >= 0) & (distances < window)
                attended = self._attend(
                    queries.transpose(0, 1)[None], keys[:, :, past], values[:, :, past], visible
                )
                result.copy_(attended[0].transpose(0, 1))
        return out

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Each is [1, heads, tokens, head_dim], and the mask says which keys a query sees."""
        if (sinks := self.weights.sinks) is not None:
            # A sink is one more token of zeros, whose score the mask supplies.
            keys, values = (F.pad(x, (0, 0, 0, 1)) for x in (keys, values))
            of_tokens = torch.where(mask, 0.0, -math.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([of_tokens, sinks[:, None, None].expand(-1, len(mask), 1)], -1)[None]
        return F.scaled_dot_product_attention(
            q.float(), keys, values, attn_mask=mask, scale=self.request.scale, enable_gqa=True
        )


def to_e4m3(x: Tensor) -> Tensor:
    """Round and saturate. torch's own conversion turns values beyond the range into NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def reference_attention(request: AttentionRequest, weights: AttentionWeights) -> Attention:
    plain = ReferenceAttention(request, weights)
    return wrap_attention(plain, request, weights, ReferenceLayerOps())


def reference_attention_workspace(request: AttentionRequest) -> int:
    """Room for a block's scores and softmax, keys and values per query head, and q in float32."""
    scores = (3 + request.sinks) * min(request.max_rows, _QUERY_BLOCK) * request.max_context
    vectors = 4 * (request.max_context + request.max_rows) * request.head_dim
    return 4 * request.heads * (scores + vectors)
