"""A model as data: every layer's request, and the parameters that make up its weights."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import attrs
import torch

from core.checkpoint.parameters import Extent, Matrix, Parameter, Slice, Stored, range_of
from core.checkpoint.repository import Repository
from core.models.rope import Rope
from core.models.shard import Shard
from core.models.speculation import Speculation
from core.ops import (
    Activation,
    AttentionRequest,
    GemmRequest,
    LayerOpsRequest,
    MoeBlockRequest,
    MoeRequest,
    Norm,
    RecurrenceRequest,
    Request,
    SamplingRequest,
)
from core.syntax import ToolSyntax
from core.units import MiB

T = TypeVar("T")
R = TypeVar("R", bound=Request, covariant=True)
Weights = dict[str, Parameter | Matrix]
"""A layer's weights, by their field in the operation's weights record, or a dotted path to it."""

_BAND_BYTES = 64 * MiB


@attrs.frozen
class Layer(Generic[R]):
    name: str
    request: R
    _list_weights: Callable[[], Weights]

    @cached_property
    def weights(self) -> Weights:
        """The weights are listed lazily, since a plan looks at only one layer of each kind."""
        return self._list_weights()

    @property
    def parameters(self) -> Iterator[Parameter]:
        for weight in self.weights.values():
            yield from weight.parameters.values() if isinstance(weight, Matrix) else [weight]


@attrs.frozen
class Linear(Layer[GemmRequest]):
    widths: tuple[int, ...]
    """The outputs of each projection that is fused into it."""


Projections = tuple[Linear, ...]
"""Projections of one input, in order: one GEMM, unless their formats differ."""


@attrs.frozen
class AttentionBlock:
    project: Projections
    """Produces [q | k | v], or [q | k] if v is k. If gated, each head of q precedes its gate."""

    mix: Layer[AttentionRequest]
    out: Linear
    rope: Rope | None


@attrs.frozen
class RecurrenceBlock:
    project: Projections
    """Produces [qkv | z | b | a], or Mamba-2's [z | xBC | dt]."""

    mix: Layer[RecurrenceRequest]
    out: Linear


@attrs.frozen
class MlpBlock:
    up: Projections
    """Produces [gate | up], or up alone. If that is one GEMM, SwiGLU is fused into it."""

    activation: Activation
    down: Linear


@attrs.frozen
class ComposedMoeBlock:
    norm: Norm
    gain: Parameter
    router: Projections
    """Produces the experts' logits, followed by the shared expert's gate if there is one.

    If it has a norm of its own, it reads the residual stream and not the experts' input.
    """

    latent: tuple[Linear, Linear] | None
    """The projections before and after the routed experts. The second applies both factors."""

    experts: Layer[MoeRequest]
    shared: MlpBlock | None
    alpha: float
    routed_scale: float
    whole: Layer[MoeBlockRequest] | str = "the block is not described as one layer"
    """All of the above as one layer, which may take their place, or else why there is none."""


@attrs.frozen
class FusedMoeBlock:
    """A `ComposedMoeBlock` whose `whole` has gone to a backend."""

    layer: Layer[MoeBlockRequest]


@attrs.frozen
class PostNormBlock:
    """stream_scale * (residual + norm(the sum of its blocks' results))"""

    blocks: "tuple[Block, ...]"
    norm: Norm
    gain: Parameter
    stream_scale: Parameter | None


Block = (
    AttentionBlock | RecurrenceBlock | MlpBlock | ComposedMoeBlock | FusedMoeBlock | PostNormBlock
)
"""Each block norms the residual stream, and adds its result to it."""


@attrs.frozen(kw_only=True)
class DraftHead:
    """A layer for multi-token prediction: it guesses a token's hidden state from the one before.

    x = from_embedding(the token's embedding) + from_hidden(hidden state), each with its own norm.
    Then come the two blocks and `gain`'s norm, whose result is the next hidden state.
    """

    norm: Norm
    final_gain: Parameter
    """The model's own final norm, which makes its hidden state. `Model.head` then has no norm."""

    from_embedding: Linear
    from_hidden: Linear
    attention: AttentionBlock
    feed_forward: MlpBlock | ComposedMoeBlock | FusedMoeBlock
    gain: Parameter

    append: AttentionRequest
    """Fills `attention`'s cache, with its weights. It has a window of 1, so it reads nothing."""

    output: GemmRequest | None
    """A 4-bit copy of `Model.head`, which the engine makes. Without one, drafts use that head."""


def parts_of(block: Block | DraftHead) -> Iterator[Block | Layer[Request] | Parameter]:
    """The block, and then in order the layers, parameters and blocks within it."""
    if not isinstance(block, DraftHead):
        yield block
    for field in attrs.fields(type(block)):
        if field is attrs.fields(ComposedMoeBlock).whole:  # It is an alternative to the parts.
            continue
        member = getattr(block, field.name)
        for part in member if isinstance(member, tuple) else [member]:
            if isinstance(part, Layer | Parameter):
                yield part
            elif isinstance(part, Block):
                yield from parts_of(part)


def layers_of(block: Block) -> Iterator[Layer[Request]]:
    return (part for part in parts_of(block) if isinstance(part, Layer))


def parameters_of(parts: Iterable[Block | Layer[Request] | Parameter]) -> Iterator[Parameter]:
    for part in parts:
        if isinstance(part, Layer | Parameter):
            yield from part.parameters if isinstance(part, Layer) else [part]


def embedding_rows(dtype: torch.dtype, tokens: Extent, hidden: int) -> Parameter:
    return Parameter.stored_as(dtype, Stored.rows("embed_tokens.weight", tokens, hidden))


@attrs.frozen(kw_only=True, eq=False)
class Model:
    """A whole model, or one rank's part of it, whose blocks then give partial sums."""

    repository: Repository
    shard: Shard
    dtype: torch.dtype
    kv_fp8: bool
    max_context: int
    max_step_tokens: int
    page_size: int
    vocabulary: int
    embedding: Parameter
    embedding_scale: float
    blocks: tuple[Block, ...]
    head: Linear
    scored_rows: int
    """How many rows of a prompt go through the head at a time, if all their logits are wanted."""

    logit_cap: float | None
    notes: tuple[str, ...]
    """Warnings about what the checkpoint asks for and does not get."""

    tool_syntaxes: tuple[ToolSyntax, ...] = ()
    speculation: Speculation | None = None
    draft_head: DraftHead | None = None
    """None unless it is the drafter."""

    @property
    def has_tied_head(self) -> bool:
        return self.embedding in self.head.parameters

    @cached_property
    def embedding_bands(self) -> tuple[Parameter, ...]:
        """The embedding's rows in order, as parameters that are small enough to pass a full GPU."""
        field, held = self.embedding.field, range_of(self.shard.tokens_held(self.vocabulary))
        hidden = field.shape[1]
        size = max(1, _BAND_BYTES // (hidden * field.dtype.itemsize))
        bands = (Slice(row, min(size, held.stop - row), self.vocabulary) for row in held[::size])
        return tuple(embedding_rows(field.dtype, band, hidden) for band in bands)

    @cached_property
    def sampling(self) -> SamplingRequest:
        rows = self.head.request.max_rows
        return SamplingRequest(dtype=self.dtype, max_rows=rows, vocabulary=self.vocabulary)

    @cached_property
    def layer_ops(self) -> LayerOpsRequest:
        return LayerOpsRequest(
            dtype=self.dtype,
            max_rows=self.max_step_tokens,
            activate=any(block.activation != "silu" for block in self._parts(MlpBlock)),
            norm_add=bool(self._parts(PostNormBlock)),
            softcap=self.logit_cap is not None,
        )

    @cached_property
    def layers(self) -> tuple[Layer[Request], ...]:
        return (*self._parts(Layer), self.head)

    @cached_property
    def blocks_on_all_rows(self) -> int:
        """How many blocks run on every row. Later ones run only on rows whose logits are wanted.

        After the last attention or recurrence, only a draft head reads the other rows' results.
        """
        if self.draft_head:
            return len(self.blocks)
        mixing = (
            count
            for count, block in enumerate(self.blocks, 1)
            if any(isinstance(part, AttentionBlock | RecurrenceBlock) for part in parts_of(block))
        )
        return max(mixing, default=0)

    @cached_property
    def kinds(self) -> list[tuple[Layer[Request], int]]:
        """One layer of each kind, and how many there are. The head is a kind of its own."""
        alike: dict[Request, list[Layer[Request]]] = {}
        for layer in self.layers[:-1]:
            alike.setdefault(layer.request, []).append(layer)
        return [*((layers[0], len(layers)) for layers in alike.values()), (self.head, 1)]

    @cached_property
    def moe_kinds(self) -> list[ComposedMoeBlock]:
        """One of each kind of the MoE blocks that are composed of several layers."""

        def kind(block: ComposedMoeBlock) -> object:
            whole = block.whole
            return (block.experts.request, whole) if isinstance(whole, str) else whole.request

        return list({kind(block): block for block in self._parts(ComposedMoeBlock)}.values())

    def fusing(self, requests: Container[MoeBlockRequest]) -> Self:
        """The model in which each MoE block that makes one of those requests is one layer."""

        def fused(block: Any) -> Any:
            match block:
                case ComposedMoeBlock(whole=Layer() as whole) if whole.request in requests:
                    return FusedMoeBlock(whole)
                case PostNormBlock():
                    return attrs.evolve(block, blocks=tuple(map(fused, block.blocks)))
                case DraftHead():
                    return attrs.evolve(block, feed_forward=fused(block.feed_forward))
            return block

        blocks = tuple(map(fused, self.blocks))
        return attrs.evolve(self, blocks=blocks, draft_head=fused(self.draft_head))

    @property
    def engine_parameters(self) -> list[Parameter]:
        """The parameters that the engine holds itself, because no backend's layer has them."""
        return [self.embedding, *self._parts(Parameter)]

    @property
    def parameters(self) -> list[Parameter]:
        """All parameters, in about the order of loading. A tied head's weight is listed once."""
        return list(dict.fromkeys(parameters_of([self.head, *self._all_parts, self.embedding])))

    @cached_property
    def slot_bytes(self) -> int:
        """The size of one sequence's state, summed over the recurrent layers."""
        return sum(block.mix.request.slot_bytes for block in self._parts(RecurrenceBlock))

    @cached_property
    def update_bytes(self) -> int:
        """The size of one sequence's `Updates`, summed over the recurrent layers."""
        return sum(block.mix.request.update_bytes for block in self._parts(RecurrenceBlock))

    @cached_property
    def forgets(self) -> bool:
        """Whether a layer drops its past, so that a prefix resumes only where that was kept."""
        attentions = (block.mix.request for block in self._parts(AttentionBlock))
        return bool(self.slot_bytes) or any("window" in each.features for each in attentions)

    @property
    def context_pages(self) -> int:
        return -(-self.max_context // self.page_size)

    @property
    def block_count(self) -> int:
        """How many blocks there are, those within others included."""
        return sum(isinstance(part, Block) for part in self._all_parts)

    def _parts(self, kind: type[T]) -> list[T]:
        return [part for part in self._all_parts if isinstance(part, kind)]

    @cached_property
    def _all_parts(self) -> list[Block | Layer[Request] | Parameter]:
        drafts = parts_of(self.draft_head) if self.draft_head else ()
        return [*(part for block in self.blocks for part in parts_of(block)), *drafts]
