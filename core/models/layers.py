"""A model as data: every layer's request, and the parameters that make up its weights."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

import attrs
import torch

from core.checkpoint.parameters import Matrix, Parameter
from core.checkpoint.repository import Repository
from core.models.rope import Rope
from core.models.shard import Shard
from core.ops import (
    AttentionRequest,
    GemmRequest,
    MoeRequest,
    Norm,
    RecurrenceRequest,
    Request,
    SamplingRequest,
)
from core.syntax import ToolSyntax

R = TypeVar("R", bound=Request, covariant=True)
Weights = dict[str, Parameter | Matrix]
"""A layer's weights, by their field in the operation's weights record."""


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
    """Produces [q | k | v]. In a gated block, each head of q is followed by its gate."""

    mix: Layer[AttentionRequest]
    out: Linear
    rope: Rope


@attrs.frozen
class RecurrenceBlock:
    project: Projections
    """Produces [qkv | z | b | a]."""

    mix: Layer[RecurrenceRequest]
    out: Linear


@attrs.frozen
class MlpBlock:
    up: Projections
    """Produces [gate | up]. If that is one GEMM, the activation is fused into it."""

    down: Linear


@attrs.frozen
class MoeBlock:
    norm: Norm
    gain: Parameter
    router: Projections
    """Produces the experts' logits, followed by the shared expert's gate if there is one."""

    experts: Layer[MoeRequest]
    shared: MlpBlock | None
    alpha: float


Block = AttentionBlock | RecurrenceBlock | MlpBlock | MoeBlock
"""Each block norms the residual stream, and adds its result to it."""


def layers_of(block: Block) -> Iterator[Layer[Request]]:
    for field in attrs.fields(type(block)):
        member = getattr(block, field.name)
        for part in member if isinstance(member, tuple) else [member]:
            if isinstance(part, Layer):
                yield part
            elif isinstance(part, MlpBlock):
                yield from layers_of(part)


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
    notes: tuple[str, ...]
    """Warnings about what the checkpoint asks for and does not get."""

    tool_syntaxes: tuple[ToolSyntax, ...] = ()

    @property
    def has_tied_head(self) -> bool:
        return self.embedding in self.head.parameters

    @cached_property
    def sampling(self) -> SamplingRequest:
        rows = self.head.request.max_rows
        return SamplingRequest(dtype=self.dtype, max_rows=rows, vocabulary=self.vocabulary)

    @cached_property
    def layers(self) -> tuple[Layer[Request], ...]:
        return (*(layer for block in self.blocks for layer in layers_of(block)), self.head)

    @cached_property
    def kinds(self) -> list[tuple[Layer[Request], int]]:
        """One layer of each kind, and how many there are. The head is a kind of its own."""
        alike: dict[Request, list[Layer[Request]]] = {}
        for layer in self.layers[:-1]:
            alike.setdefault(layer.request, []).append(layer)
        return [*((layers[0], len(layers)) for layers in alike.values()), (self.head, 1)]

    @property
    def engine_parameters(self) -> list[Parameter]:
        """The parameters that the engine holds itself, because no backend's layer has them."""
        return [self.embedding, *(b.gain for b in self.blocks if isinstance(b, MoeBlock))]

    @property
    def parameters(self) -> list[Parameter]:
        """All parameters, in about the order of loading. A tied head's weight is listed once."""
        found = list(self.head.parameters)
        for block in self.blocks:
            found += [block.gain] if isinstance(block, MoeBlock) else []
            found += [p for layer in layers_of(block) for p in layer.parameters]
        return list(dict.fromkeys([*found, self.embedding]))

    @property
    def page_bytes(self) -> int:
        """The size of one KV page, summed over the attention layers."""
        return sum(b.mix.request.page_bytes for b in self.blocks if isinstance(b, AttentionBlock))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The attention layers' distinct windows. Without such layers, pages take no memory."""
        blocks = (block for block in self.blocks if isinstance(block, AttentionBlock))
        return tuple(dict.fromkeys(block.mix.request.window for block in blocks)) or (None,)

    @property
    def slot_bytes(self) -> int:
        """The size of one sequence's state, summed over the recurrent layers."""
        return sum(b.mix.request.slot_bytes for b in self.blocks if isinstance(b, RecurrenceBlock))

    @property
    def context_pages(self) -> int:
        return -(-self.max_context // self.page_size)
