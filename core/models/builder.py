"""Turning a family's blocks into requests and parameters, for one checkpoint and one rank."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, assert_never

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.parameters import Extent, Parameter, Stored, size_of
from core.checkpoint.quantization.kv_cache import kv_scales
from core.checkpoint.quantization.scheme import DENSE, Quantization, Scheme
from core.errors import ArchfitError
from core.models import blocks
from core.models.family import Decoder
from core.models.layers import (
    AttentionBlock,
    Block,
    Layer,
    Linear,
    MlpBlock,
    MoeBlock,
    Projections,
    RecurrenceBlock,
    Weights,
)
from core.models.matrices import Piece, bank, fuse, fusion_key
from core.models.shard import Shard, end_to_end, require_clean_cuts
from core.ops import AttentionRequest, GemmRequest, MoeRequest, RecurrenceRequest

PAGE_SIZE = 16

Parts = Mapping[str, Extent | list[Extent]]
"""Projections by name, each with the slice or slices of its outputs that this rank holds."""


@attrs.frozen(kw_only=True)
class Builder:
    config: Config
    decoder: Decoder
    quantization: Quantization
    dtype: torch.dtype
    kv_fp8: bool
    max_context: int
    max_rows: int
    shard: Shard

    def block(self, layer: str, block: blocks.Block) -> Block:
        name, norm = f"{layer}.{block.module}", f"{layer}.{block.norm}"
        match block:
            case blocks.Attention():
                return self._attention(name, norm, block)
            case blocks.GatedDeltaNet():
                return self._recurrence(name, norm, block)
            case blocks.Mlp():
                return self._mlp(name, norm, block)
            case blocks.Moe():
                return self._moe(name, norm, block)
        assert_never(block)

    def _attention(self, name: str, norm: str, block: blocks.Attention) -> AttentionBlock:
        dim, (q, k, v, out) = block.head_dim, block.projections
        # A window that covers the whole context has no effect, so the layer is a full one.
        window = block.window if block.window and block.window < self.max_context else None
        scale = dim**-0.5 if block.scale is None else block.scale
        rotary_scale = block.rope.attention_factor
        if block.rope.dim == dim:  # All of q and k is scaled, which any backend can do to scores.
            scale, rotary_scale = scale * rotary_scale**2, 1.0
        with self._blaming(block.module):
            whole = AttentionRequest(
                heads=block.heads,
                kv_heads=block.kv_heads,
                head_dim=dim,
                scale=scale,
                qk_norm=self.decoder.norm if block.qk_norm else None,
                rotary_dim=block.rope.dim,
                rotary_scale=rotary_scale,
                gated=block.gated,
                window=window,
                page_size=PAGE_SIZE,
                max_context=self.max_context,
                **self._common,
            )
        whole = whole.with_fp8_kv() if self.kv_fp8 else whole
        heads = partial(self.shard.split, name, whole.heads, "heads")
        kv_heads = partial(self.shard.split_or_replicate, name, whole.kv_heads, "KV heads")
        request = attrs.evolve(whole, heads=size_of(heads()), kv_heads=size_of(kv_heads()))
        parts = {q: heads(dim * (1 + block.gated)), k: kv_heads(dim), v: kv_heads(dim)}

        def list_weights() -> Weights:
            gains = ("q_norm", "k_norm") if block.qk_norm else ()
            weights: Weights = {g: self._vector(f"{name}.{g}.weight", dim) for g in gains}
            if self.kv_fp8:
                scheme = self.quantization.kv_cache
                weights |= kv_scales(scheme, name, (k, v), block.kv_heads, self.config.origin)
            return weights

        return AttentionBlock(
            project=self.projections(name, parts, norm=norm, bias=block.qkv_bias),
            mix=Layer(name, request, list_weights),
            out=self._output(name, out, heads(dim), bias=block.out_bias),
            rope=block.rope,
        )

    def _recurrence(self, name: str, norm: str, block: blocks.GatedDeltaNet) -> RecurrenceBlock:
        with self._blaming(block.module):
            whole = RecurrenceRequest(
                key_heads=block.key_heads,
                value_heads=block.value_heads,
                key_dim=block.key_dim,
                value_dim=block.value_dim,
                conv_width=block.conv_width,
                eps=self.decoder.norm.eps,
                **self._common,
            )
        values = partial(self.shard.split, name, whole.value_heads, "value heads")
        keys = partial(self.shard.split_or_replicate, name, whole.key_heads, "key heads")
        heads, width = values(), values(whole.value_dim)
        channels = end_to_end(keys(whole.key_dim), keys(whole.key_dim), width)
        request = attrs.evolve(whole, key_heads=size_of(keys()), value_heads=size_of(heads))

        def list_weights() -> Weights:
            taps = (Stored.rows(f"{name}.conv1d.weight", c, 1, whole.conv_width) for c in channels)
            conv = Parameter.stored_as(self.dtype, *taps)
            a_log, dt_bias = (Stored.rows(f"{name}.{key}", heads) for key in ("A_log", "dt_bias"))
            field = attrs.evolve(conv.field, shape=(request.channels, request.conv_width))
            return {
                "conv": attrs.evolve(conv, field=field),
                # These two are exponentiated, and some checkpoints store them in float32.
                "a_log": Parameter.stored_as(torch.float32, a_log),
                "dt_bias": Parameter.stored_as(torch.float32, dt_bias),
                "norm": self._vector(f"{name}.norm.weight", request.value_dim),
            }

        parts: Parts = {
            "in_proj_qkv": channels,
            "in_proj_z": width,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
        return RecurrenceBlock(
            project=self.projections(name, parts, norm=norm),
            mix=Layer(name, request, list_weights),
            out=self._output(name, "out_proj", width),
        )

    def _mlp(self, name: str, norm: str, block: blocks.Mlp) -> MlpBlock:
        inner, (gate, up, down) = self._inner(name, block.inner), block.projections
        parts = {gate: inner, up: inner}
        return MlpBlock(
            self.projections(name, parts, norm=norm, swiglu=True, bias=block.bias),
            self._output(name, down, inner, bias=block.bias),
        )

    def _moe(self, name: str, norm: str, block: blocks.Moe) -> MoeBlock:
        experts, router, shared = self._experts(name, block), {block.router: block.experts}, None
        if block.shared_inner:
            expert, (gate, up, down) = f"{name}.shared_expert", block.projections
            inner = self._inner(expert, block.shared_inner)
            shared = MlpBlock(
                self.projections(expert, {gate: inner, up: inner}, swiglu=True),
                self.projections(expert, {down: self.decoder.hidden}, inputs=inner)[0],
            )
            router["shared_expert_gate"] = 1
        return MoeBlock(
            norm=self.decoder.norm,
            gain=self._vector(f"{norm}.weight", self.decoder.hidden),
            router=self.projections(name, router, only_if_listed=True),
            experts=experts,
            shared=shared,
            alpha=self.decoder.residual_scale,
        )

    def _experts(self, module: str, block: blocks.Moe) -> Layer[MoeRequest]:
        name, hidden = f"{module}.experts", self.decoder.hidden
        inner = self._inner(name, block.inner)
        with self._blaming(name):
            scheme = self._experts_scheme(name, block) if block.quantizable else DENSE
        extents = {"gate_up": (inner, hidden), "down": (hidden, inner)}
        for extent in extents.values():
            require_clean_cuts(name, scheme, *extent)
        with self._blaming(name):
            request = MoeRequest(
                hidden=hidden,
                intermediate=size_of(inner),
                experts=block.experts,
                top_k=block.top_k,
                renormalize=block.renormalize,
                **self._common | scheme.keywords_for(inner),
            )
        parts = {"gate_up": block.projections[:2], "down": block.projections[2:]}
        stacked = {key: f"{module}.{each}" for key, each in zip(parts, block.stacked, strict=True)}

        def list_weights() -> Weights:
            return {
                key: bank(request, shape, name, parts[key], scheme, stacked[key], extents[key])
                for key, shape in request.bank_shapes.items()
            }

        return Layer(name, request, list_weights)

    def _experts_scheme(self, module: str, block: blocks.Moe) -> Scheme:
        modules = (
            f"{module}.{expert}.{part}"
            for expert in self.quantization.representative_experts(module, block.experts)
            for part in block.projections
        )
        names = {self.quantization.scheme_of(name): name for name in modules}
        if len(names) > 1:
            found = " and ".join(f"{scheme.format} in {name}" for scheme, name in names.items())
            raise ArchfitError(f"one layer's experts must be stored alike, not as {found}")
        return next(iter(names))

    def projections(
        self,
        module: str,
        parts: Parts,
        inputs: Extent | None = None,
        norm: str | None = None,
        only_if_listed: bool = False,
        **fusion: Any,
    ) -> Projections:
        """The `parts` of `module` that share an input, fused wherever their schemes allow."""
        prefix = f"{module}." if module else ""
        pieces = [
            (prefix + part, outputs, self.quantization.scheme_of(prefix + part, only_if_listed))
            for part, taken in parts.items()
            for outputs in (taken if isinstance(taken, list) else [taken])
        ]
        runs = [list(run) for _, run in groupby(pieces, key=fusion_key)]
        if len(runs) > 1:
            fusion.pop("swiglu", None)
        return tuple(
            self._linear(prefix, run, inputs or self.decoder.hidden, norm, fusion) for run in runs
        )

    def _linear(
        self,
        prefix: str,
        pieces: list[Piece],
        inputs: Extent,
        norm: str | None,
        fusion: dict[str, Any],
    ) -> Linear:
        widths: dict[str, int] = {}
        for module, outputs, scheme in pieces:
            require_clean_cuts(module, scheme, outputs, inputs)
            widths[module] = widths.get(module, 0) + size_of(outputs)
        name = prefix + "+".join(module.removeprefix(prefix) for module in widths)
        with self._blaming(name):
            request = GemmRequest(
                in_features=size_of(inputs),
                out_features=sum(widths.values()),
                norm=self.decoder.norm if norm else None,
                **self._common | scheme.keywords_for(inputs) | fusion,
            )

        def list_weights() -> Weights:
            weights: Weights = {"weight": fuse(request, pieces, inputs)}
            if request.bias:
                biases = (Stored.rows(f"{module}.bias", outputs) for module, outputs, _ in pieces)
                weights["bias"] = Parameter.stored_as(self.dtype, *biases)
            if norm:
                weights["norm"] = self._vector(f"{norm}.weight", request.in_features)
            return weights

        return Linear(name, request, list_weights, tuple(widths.values()))

    def _output(self, module: str, part: str, inputs: Extent, bias: bool = False) -> Linear:
        return self.projections(
            module,
            {part: self.decoder.hidden},
            inputs,
            bias=bias,
            residual=True,
            alpha=self.decoder.residual_scale,
        )[0]

    def _inner(self, layer: str, width: int) -> Extent:
        return self.shard.split(layer, width, "inner values")

    @property
    def _common(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "max_rows": self.max_rows}

    def _vector(self, name: str, size: int) -> Parameter:
        return Parameter.stored_as(self.dtype, Stored(name, (size,)))

    @contextlib.contextmanager
    def _blaming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except ArchfitError as error:
            raise self.config.refusal(f"{layer}: {error}") from error
