"""A described model with its weights loaded, its backends built and its caches allocated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, assert_never

import torch
from torch import Tensor

from core import ops
from core.checkpoint.parameters import Matrix, Parameter, Read
from core.cuda import CAPTURE_LOCK
from core.model.layers import (
    AttentionBlock,
    Block,
    Layer,
    Linear,
    MlpBlock,
    Model,
    MoeBlock,
    Projections,
    RecurrenceBlock,
)
from core.selection.demand import glue_for
from core.selection.selection import Selection


class Mixer(NamedTuple):
    """Attention or a recurrence, with its cache. Nothing else lets one row see another."""

    run: Callable[..., Tensor]
    """(batch, *inputs) -> [rows, width]"""

    width: int


Mix = Callable[..., Tensor]
"""(mixer, *inputs) -> the mixer's result: how a pass gets its mixers run."""

Forward = Callable[[Tensor, Mix], Tensor]
"""A block: the residual stream [rows, hidden] in, and out again with the block's share added."""


class Network:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        builder = _Builder(
            selection, lambda p: self._embedding if p is model.embedding else read(p)
        )
        self._scale, self.dtype = model.embedding_scale, model.dtype
        self.mixer_widths = builder.mixer_widths
        try:
            # A head of its own is the most to repack, so it comes while the device is empty. The
            # embedding is never repacked, so it comes last and leaves its room to what is.
            if not model.has_tied_head:
                self.head = builder.gemm(model.head)
                """From the residual stream to logits, final norm included."""
            self._blocks = [builder.block(block) for block in model.blocks]
            self._embedding: Tensor = read(model.embedding)
            if model.has_tied_head:
                self.head = builder.gemm(model.head)
        except BaseException:
            vars(self).clear()  # the traceback holds this object
            raise

    def __call__(self, tokens: Tensor, batch: ops.Batch) -> Tensor:
        """The residual stream after the last block."""
        return self.run(tokens, lambda mixer, *inputs: mixer.run(batch, *inputs))

    def run(self, tokens: Tensor, mix: Mix) -> Tensor:
        x = self._embedding.index_select(0, tokens)
        if self._scale != 1:
            x *= self._scale
        for block in self._blocks:
            x = block(x, mix)
        return x


class _Builder:
    def __init__(self, selection: Selection, read: Read) -> None:
        self._selection, self._source = selection, read
        self._device = selection.device.torch_device
        self.mixer_widths: set[int] = set()

    def block(self, block: Block) -> Forward:
        match block:
            case AttentionBlock():
                return self._attention(block)
            case RecurrenceBlock():
                return self._recurrence(block)
            case MlpBlock():
                up, down = self._gate_up(block.up), self.gemm(block.down)
                return lambda x, mix: down(up(x), x)
            case MoeBlock():
                return self._moe(block)
        assert_never(block)

    def gemm(self, layer: Linear) -> ops.Gemm:
        gemm = self._selection.build(layer.request, ops.GemmWeights(**self._weights(layer)))
        self._return_freed_memory()
        return gemm

    def _read(self, parameter: Parameter) -> Tensor:
        tensor = self._source(parameter)
        self._return_freed_memory()  # what converting it took
        return tensor

    def _return_freed_memory(self) -> None:
        """Before the next tensor is allocated, and not just when loading ends.

        torch would cut that tensor out of a record's freed block, and could then neither give the
        rest back nor fit the next layer's record in it.
        """
        if self._selection.device.is_gpu:
            with CAPTURE_LOCK:
                torch.cuda.empty_cache()

    def _weights(self, layer: Layer[ops.Request]) -> dict[str, Any]:
        return {
            field: weight.read(self._read) if isinstance(weight, Matrix) else self._read(weight)
            for field, weight in layer.weights.items()
        }

    def _projections(self, layers: Projections) -> Callable[[Tensor], Sequence[Tensor]]:
        """Gives each projection's output as a view."""
        runs = [(self.gemm(layer), layer.widths) for layer in layers]
        return lambda x: [y for gemm, widths in runs for y in gemm(x).split_with_sizes(widths, 1)]

    def _gate_up(self, layers: Projections) -> Callable[[Tensor], Tensor]:
        if layers[0].request.swiglu:
            return self.gemm(layers[0])
        project, glue = self._projections(layers), self._glue(layers[0])
        return lambda x: glue.swiglu(torch.cat(list(project(x)), dim=1))

    def _glue(self, layer: Layer[ops.Request]) -> ops.LayerOps:
        return self._selection.build(glue_for(layer.request))

    def _mixer(self, run: Callable[..., Tensor], out: Linear) -> Mixer:
        self.mixer_widths.add(width := out.request.in_features)
        return Mixer(run, width)

    def _attention(self, block: AttentionBlock) -> Forward:
        request = block.mix.request
        project, out = self._projections(block.project), self.gemm(block.out)
        frequencies = block.rope.frequencies().to(self._device)
        weights = ops.AttentionWeights(**self._weights(block.mix), frequencies=frequencies)
        attend = self._selection.build(request, weights)
        cache = ops.KVCache.allocate(request, self._selection.memory.kv_pages, self._device)
        gated, dim = request.gated, request.head_dim

        def run(batch: ops.Batch, *projected: Tensor) -> Tensor:
            q, k, v = (part.unflatten(1, (-1, dim)) for part in projected)
            q, gate = (q[:, 0::2], q[:, 1::2]) if gated else (q, None)
            return attend(q, k, v, gate, cache, batch).flatten(1)

        mixer = self._mixer(run, block.out)
        return lambda x, mix: out(mix(mixer, *project(x)), x)

    def _recurrence(self, block: RecurrenceBlock) -> Forward:
        request = block.mix.request
        project, out = self._projections(block.project), self.gemm(block.out)
        weights = ops.RecurrenceWeights(**self._weights(block.mix))
        recur = self._selection.build(request, weights)
        state = ops.RecurrentState.allocate(request, self._selection.memory.max_batch, self._device)

        def run(batch: ops.Batch, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Tensor:
            return recur(qkv, z, b, a, state, batch)

        mixer = self._mixer(run, block.out)
        return lambda x, mix: out(mix(mixer, *project(x)), x)

    def _moe(self, block: MoeBlock) -> Forward:
        glue, gain = self._glue(block.experts), self._read(block.gain)
        router = self._projections(block.router)
        layer = block.experts
        experts = self._selection.build(layer.request, ops.MoeWeights(**self._weights(layer)))
        self._return_freed_memory()
        shared = block.shared and (self._gate_up(block.shared.up), self.gemm(block.shared.down))

        def forward(x: Tensor, mix: Mix) -> Tensor:
            normed = glue.norm(x, gain, block.norm)
            logits, *shared_gate = router(normed)
            x = glue.add(experts(normed, logits), None, block.alpha, x)
            if shared:
                up, down = shared
                x = glue.add(glue.gate(down(up(normed)), shared_gate[0]), None, block.alpha, x)
            return x

        return forward
