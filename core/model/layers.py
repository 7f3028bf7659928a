"""A model as data: every layer's request, and the parameters that make up its weights."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import attrs
import torch

from core.checkpoint.parameters import Parameter
from core.checkpoint.repository import Repository
from core.ops import AttentionRequest, GemmRequest, MoeRequest, Norm, RecurrenceRequest, Request

R = TypeVar("R", bound=Request, covariant=True)


@attrs.frozen
class Layer(Generic[R]):
    name: str
    request: R
    parameters: dict[str, Parameter]
    """By their field in the operation's weights record."""


@attrs.frozen
class AttentionBlock:
    project: Layer[GemmRequest]
    """To [q | k | v]. In a gated block, each head of q is followed by its gate."""

    mix: Layer[AttentionRequest]
    out: Layer[GemmRequest]
    frequencies: tuple[float, ...]


@attrs.frozen
class RecurrenceBlock:
    project: Layer[GemmRequest]
    """To [qkv | z | b | a]."""

    mix: Layer[RecurrenceRequest]
    out: Layer[GemmRequest]


@attrs.frozen
class MlpBlock:
    up: Layer[GemmRequest]
    down: Layer[GemmRequest]


@attrs.frozen
class MoeBlock:
    norm: Norm
    gain: Parameter
    router: Layer[GemmRequest]
    """To the experts' logits, followed by the shared expert's gate if there is one."""

    experts: Layer[MoeRequest]
    shared: MlpBlock | None
    alpha: float


Block = AttentionBlock | RecurrenceBlock | MlpBlock | MoeBlock
"""Each block norms the residual stream, and adds its result to it."""


def layers_of(block: Block) -> Iterator[Layer[Request]]:
    for part in attrs.astuple(block, recurse=False):
        if isinstance(part, Layer):
            yield part
        elif isinstance(part, MlpBlock):
            yield from layers_of(part)


@attrs.frozen(kw_only=True, eq=False)
class Model:
    repository: Repository
    dtype: torch.dtype
    max_context: int
    max_step_tokens: int
    page_size: int
    embedding: Parameter
    embedding_scale: float
    blocks: tuple[Block, ...]
    head: Layer[GemmRequest]

    @property
    def vocabulary(self) -> int:
        return self.embedding.shape[0]

    @property
    def layers(self) -> list[Layer[Request]]:
        return [*(layer for block in self.blocks for layer in layers_of(block)), self.head]

    @property
    def parameters(self) -> list[Parameter]:
        """Each one once, so a tied head adds nothing."""
        gains = [block.gain for block in self.blocks if isinstance(block, MoeBlock)]
        others = [p for layer in self.layers for p in layer.parameters.values()]
        return list(dict.fromkeys([self.embedding, *gains, *others]))

    @property
    def page_bytes(self) -> int:
        """One KV page in every attention layer."""
        return sum(b.mix.request.page_bytes for b in self.blocks if isinstance(b, AttentionBlock))

    @property
    def slot_bytes(self) -> int:
        """One sequence's state in every recurrent layer."""
        return sum(b.mix.request.slot_bytes for b in self.blocks if isinstance(b, RecurrenceBlock))

    @property
    def context_pages(self) -> int:
        return -(-self.max_context // self.page_size)
