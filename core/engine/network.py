"""A described model with its weights loaded, its backends built and its caches allocated."""

from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor

from core import ops
from core.checkpoint.parameters import Parameter, Read
from core.model.layers import (
    AttentionBlock,
    Block,
    Layer,
    MlpBlock,
    Model,
    MoeBlock,
    RecurrenceBlock,
)
from core.selection.selection import Selection, glue_for

Forward = Callable[[Tensor, ops.Batch], Tensor]
"""A block: the residual stream [rows, hidden] in, and out again with the block's share added."""


class Network:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self._embedding, self._scale = read(model.embedding), model.embedding_scale
        builder = _Builder(
            selection, lambda p: self._embedding if p is model.embedding else read(p)
        )
        self._blocks = [builder.block(block) for block in model.blocks]
        self.head = builder.gemm(model.head)
        """From the residual stream to logits, final norm included."""

    def __call__(self, tokens: Tensor, batch: ops.Batch) -> Tensor:
        """The residual stream after the last block."""
        x = self._embedding.index_select(0, tokens)
        if self._scale != 1:
            x *= self._scale
        for block in self._blocks:
            x = block(x, batch)
        return x


class _Builder:
    def __init__(self, selection: Selection, read: Read) -> None:
        self._selection, self._read = selection, read
        self._device = selection.device.torch_device

    def block(self, block: Block) -> Forward:
        match block:
            case AttentionBlock():
                return self._attention(block)
            case RecurrenceBlock():
                return self._recurrence(block)
            case MlpBlock():
                up, down = self.gemm(block.up), self.gemm(block.down)
                return lambda x, batch: down(up(x), x)
            case MoeBlock():
                return self._moe(block)
        assert_never(block)

    def gemm(self, layer: Layer[ops.GemmRequest]) -> ops.Gemm:
        tensors = self._tensors(layer.parameters)
        weight = ops.DenseWeight(tensors.pop("weight"))
        return self._selection.build(layer.request, ops.GemmWeights(weight, **tensors))

    def _tensors(self, parameters: dict[str, Parameter]) -> dict[str, Tensor]:
        return {field: self._read(parameter) for field, parameter in parameters.items()}

    def _attention(self, block: AttentionBlock) -> Forward:
        request = block.mix.request
        project, out = self.gemm(block.project), self.gemm(block.out)
        frequencies = torch.tensor(block.frequencies, dtype=torch.float32, device=self._device)
        weights = ops.AttentionWeights(
            **self._tensors(block.mix.parameters), frequencies=frequencies
        )
        attend = self._selection.build(request, weights)
        cache = ops.KVCache.allocate(request, self._selection.memory.kv_pages, self._device)
        gated, dim = request.gated, request.head_dim
        heads = [request.heads * (1 + gated), request.kv_heads, request.kv_heads]

        def forward(x: Tensor, batch: ops.Batch) -> Tensor:
            q, k, v = project(x).unflatten(1, (-1, dim)).split(heads, dim=1)
            q, gate = (q[:, 0::2], q[:, 1::2]) if gated else (q, None)
            return out(attend(q, k, v, gate, cache, batch).flatten(1), x)

        return forward

    def _recurrence(self, block: RecurrenceBlock) -> Forward:
        request = block.mix.request
        project, out = self.gemm(block.project), self.gemm(block.out)
        weights = ops.RecurrenceWeights(**self._tensors(block.mix.parameters))
        recur = self._selection.build(request, weights)
        state = ops.RecurrentState.allocate(request, self._selection.memory.max_batch, self._device)
        heads = request.value_heads
        widths = [request.channels, heads * request.value_dim, heads, heads]

        def forward(x: Tensor, batch: ops.Batch) -> Tensor:
            qkv, z, b, a = project(x).split(widths, dim=1)
            return out(recur(qkv, z, b, a, state, batch), x)

        return forward

    def _moe(self, block: MoeBlock) -> Forward:
        request = block.experts.request
        glue = self._selection.build(glue_for(request))
        gain, router = self._read(block.gain), self.gemm(block.router)
        banks = {k: ops.DenseWeight(v) for k, v in self._tensors(block.experts.parameters).items()}
        experts = self._selection.build(request, ops.MoeWeights(**banks))
        shared = block.shared and (self.gemm(block.shared.up), self.gemm(block.shared.down))

        def forward(x: Tensor, batch: ops.Batch) -> Tensor:
            normed = glue.norm(x, gain, block.norm)
            logits, shared_gate = router(normed).tensor_split([request.experts], dim=1)
            x = glue.add(experts(normed, logits), None, block.alpha, x)
            if shared:
                up, down = shared
                x = glue.add(glue.gate(down(up(normed)), shared_gate), None, block.alpha, x)
            return x

        return forward
