"""A described model with its weights loaded, its backends built and its caches allocated."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, assert_never

import torch
from torch import Tensor

from core import ops
from core.checkpoint.parameters import Matrix, Parameter, Read
from core.cuda import CAPTURE_LOCK
from core.engine import vocabulary
from core.engine.cache.tensors import CacheTensors, layout_of
from core.errors import CLOSED, ArchfitError
from core.models.layers import (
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
from core.ops.layer_ops import layer_ops_for
from core.selection.selection import Selection

Batches = Sequence[ops.Batch]
"""A step's batch for each KV group."""


class Mixer(NamedTuple):
    """Attention or a recurrence, with its cache. Nothing else lets one row see another."""

    run: Callable[..., Tensor]
    """(batches, *inputs) -> [rows, width]"""

    width: int


Mix = Callable[..., Tensor]
"""(mixer, *inputs) -> the mixer's result. The caller of a forward pass decides how mixers run."""

Forward = Callable[[Tensor, Mix], Tensor]
"""A block's forward pass: it takes the residual stream [rows, hidden] and adds its result."""


class Network:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self._model, self._ranks = model, selection.ranks
        if model.shard.ranks > 1 and self._ranks is None:
            raise ArchfitError("a plan for several ranks runs only in core.LLM, on all of them")
        self.caches = CacheTensors(layout_of(selection, model), selection.device.torch_device)
        builder = _Builder(
            selection, self.caches, lambda p: self._embedding if p is model.embedding else read(p)
        )
        self._scale, self.dtype = model.embedding_scale, model.dtype
        self.mixer_widths = builder.mixer_widths
        self.is_abandoned = False
        """Another thread sets it to end a forward pass, which on a CPU can take minutes."""

        try:
            # An untied head is the largest matrix to repack, so it is built while the device is
            # empty. The embedding is never repacked, so it comes last and repacking can use its
            # room.
            if not model.has_tied_head:
                self.head = builder.head(model)
                """Maps the residual stream to logits, final norm included."""
            self._blocks = [builder.block(block) for block in model.blocks]
            self._embedding: Tensor = read(model.embedding)
            if model.has_tied_head:
                self.head = builder.head(model)
        except BaseException:
            vars(self).clear()  # The traceback holds this object, and would keep its weights alive.
            raise

    def __call__(self, tokens: Tensor, batches: Batches) -> Tensor:
        """The residual stream after the last block."""
        return self.run(tokens, lambda mixer, *inputs: mixer.run(batches, *inputs))

    def run(self, tokens: Tensor, mix: Mix) -> Tensor:
        if self._ranks is None:
            x = self._embedding.index_select(0, tokens)
        else:
            x = vocabulary.embed(self._embedding, tokens, self._model, self._ranks)
        if self._scale != 1:
            x *= self._scale
        for block in self._blocks:
            if self.is_abandoned:
                raise ArchfitError(CLOSED)
            x = block(x, mix)
        return x


class _Builder:
    def __init__(self, selection: Selection, caches: CacheTensors, read: Read) -> None:
        self._selection, self._caches, self._source = selection, caches, read
        self._device = selection.device.torch_device
        self._ranks = selection.ranks
        self._is_first = self._ranks is None or self._ranks.rank == 0
        """The ranks' results are summed, so only the first rank adds the residual and a bias."""

        self.mixer_widths: set[int] = set()

    def block(self, block: Block) -> Forward:
        forward, ranks = self._local_forward(block), self._ranks
        return forward if ranks is None else lambda x, mix: ranks.all_reduce(forward(x, mix))

    def head(self, model: Model) -> Callable[[Tensor], Tensor]:
        head = self._gemm(model.head)
        return head if self._ranks is None else vocabulary.whole_head(head, model, self._ranks)

    def _local_forward(self, block: Block) -> Forward:
        match block:
            case AttentionBlock():
                return self._attention(block)
            case RecurrenceBlock():
                return self._recurrence(block)
            case MlpBlock():
                up, down = self._gate_up(block.up), self._output(block.down)
                return lambda x, mix: down(up(x), x)
            case MoeBlock():
                return self._moe(block)
        assert_never(block)

    def _gemm(self, layer: Linear, keeps_bias: bool = True) -> ops.Gemm:
        weights = ops.GemmWeights(**self._weights(layer))
        # The bias is zeroed rather than dropped, so that all ranks make the same request.
        if weights.bias is not None and not keeps_bias:
            weights.bias.zero_()
        gemm = self._selection.build(layer.request, weights)
        del weights
        self._return_freed_memory()
        return gemm

    def _output(self, layer: Linear) -> Callable[[Tensor, Tensor], Tensor]:
        """(x, residual) -> a block's result."""
        gemm = self._gemm(layer, keeps_bias=self._is_first)
        return gemm if self._is_first else lambda x, residual: gemm(x)

    def _read(self, parameter: Parameter) -> Tensor:
        tensor = self._source(parameter)
        self._return_freed_memory()  # Converting the tensor may have left temporaries.
        return tensor

    def _return_freed_memory(self) -> None:
        """Empty torch's cache now, before the next tensor is allocated.

        Otherwise torch would carve that tensor out of a record's freed block, and could then
        neither release the rest of the block nor fit the next layer's record in it.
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
        """Build the GEMMs, as a function that returns each projection's output as a view.

        The smallest runs first. With dependent launch, a backend can then let the next one fetch
        its first weights meanwhile, so that the small one takes no time of its own.
        """
        gemms = [self._gemm(layer) for layer in layers]
        order = sorted(range(len(layers)), key=lambda i: layers[i].request.out_features)

        def project(x: Tensor) -> list[Tensor]:
            results = {i: gemms[i](x).split_with_sizes(layers[i].widths, 1) for i in order}
            return [y for i in range(len(layers)) for y in results[i]]

        return project

    def _gate_up(self, layers: Projections) -> Callable[[Tensor], Tensor]:
        if layers[0].request.swiglu:
            return self._gemm(layers[0])
        project, layer_ops = self._projections(layers), self._layer_ops(layers[0])
        return lambda x: layer_ops.swiglu(torch.cat(list(project(x)), dim=1))

    def _layer_ops(self, layer: Layer[ops.Request]) -> ops.LayerOps:
        return self._selection.build(layer_ops_for(layer.request))

    def _mixer(self, run: Callable[..., Tensor], out: Linear) -> Mixer:
        self.mixer_widths.add(width := out.request.in_features)
        return Mixer(run, width)

    def _attention(self, block: AttentionBlock) -> Forward:
        request = block.mix.request
        project, out = self._projections(block.project), self._output(block.out)
        frequencies = block.rope.frequencies().to(self._device)
        stored = self._weights(block.mix)
        k_scale, v_scale = (float(stored.pop(name, 1)) for name in ("k_scale", "v_scale"))
        weights = ops.AttentionWeights(
            **stored, frequencies=frequencies, k_scale=k_scale, v_scale=v_scale
        )
        attend = self._selection.build(request, weights)
        cache, group = self._caches.add_kv(request), self._caches.group_of(request)
        gated, dim = request.gated, request.head_dim

        def run(batches: Batches, *projected: Tensor) -> Tensor:
            q, k, v = (part.unflatten(1, (-1, dim)) for part in projected)
            q, gate = (q[:, 0::2], q[:, 1::2]) if gated else (q, None)
            return attend(q, k, v, gate, cache, batches[group]).flatten(1)

        mixer = self._mixer(run, block.out)
        return lambda x, mix: out(mix(mixer, *project(x)), x)

    def _recurrence(self, block: RecurrenceBlock) -> Forward:
        request = block.mix.request
        project, out = self._projections(block.project), self._output(block.out)
        weights = ops.RecurrenceWeights(**self._weights(block.mix))
        recur = self._selection.build(request, weights)
        state = self._caches.add_state(request)

        def run(batches: Batches, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Tensor:
            return recur(qkv, z, b, a, state, batches[0])

        mixer = self._mixer(run, block.out)
        return lambda x, mix: out(mix(mixer, *project(x)), x)

    def _moe(self, block: MoeBlock) -> Forward:
        layer_ops, gain = self._layer_ops(block.experts), self._read(block.gain)
        router = self._projections(block.router)
        layer = block.experts
        experts = self._selection.build(layer.request, ops.MoeWeights(**self._weights(layer)))
        self._return_freed_memory()
        shared = block.shared and (self._gate_up(block.shared.up), self._gemm(block.shared.down))
        is_first = self._is_first

        def forward(x: Tensor, mix: Mix) -> Tensor:
            normed = layer_ops.norm(x, gain, block.norm)
            logits, *shared_gate = router(normed)
            x = layer_ops.add(experts(normed, logits), None, block.alpha, x if is_first else None)
            if shared:
                up, down = shared
                x = layer_ops.add(
                    layer_ops.gate(down(up(normed)), shared_gate[0]), None, block.alpha, x
                )
            return x

        return forward
