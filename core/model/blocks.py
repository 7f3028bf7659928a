"""One block's requests and tensor names, read off a config."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Any

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.parameters import Extent, Parameter, Stored, size_of
from core.checkpoint.quantization import DENSE, Quantization, Scheme
from core.errors import ArchfitError
from core.model.families import Family
from core.model.layers import (
    AttentionBlock,
    Layer,
    Linear,
    MlpBlock,
    MoeBlock,
    Projections,
    RecurrenceBlock,
    Weights,
)
from core.model.limits import MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH
from core.model.matrices import Piece, bank, fuse
from core.model.rope import Rope
from core.model.shard import Shard, end_to_end, require_clean_cuts
from core.ops import AttentionRequest, GemmRequest, MoeRequest, Norm, RecurrenceRequest

PAGE_SIZE = 16

_EXPERT_PARTS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}

Parts = Mapping[str, Extent | list[Extent]]
"""Projections by name, each with the outputs that are taken of it, in one run or in several."""


class BlockReader:
    def __init__(
        self,
        config: Config,
        family: Family,
        quantization: Quantization,
        dtype: torch.dtype,
        max_context: int,
        max_rows: int,
        shard: Shard,
    ) -> None:
        self._quantization, self._shard = quantization, shard
        # Most layers repeat a request.
        self._gemm_request = cache(GemmRequest)
        self._resized: Callable[..., Any] = cache(attrs.evolve)
        self._config, self._family, self._dtype = config, family, dtype
        self._max_context = max_context
        self._common: dict[str, Any] = {"dtype": dtype, "max_rows": max_rows}
        self._norm = Norm(config.number("rms_norm_eps", 1e-6), family.norm_offset)
        self._alpha = self.multiplier("residual_multiplier")
        self.hidden = self._width("hidden_size")

    def multiplier(self, key: str) -> float:
        return self._config.number(key, 1.0) if self._family.granite else 1.0

    def attention(self, layer: str) -> AttentionBlock:
        (whole, rope), name = self._attention, f"{layer}.self_attn"
        dim = whole.head_dim
        heads = partial(self._shard.split, name, whole.heads, "heads")
        kv_heads = partial(self._shard.split_or_share, name, whole.kv_heads, "KV heads")
        request = self._resized(whole, heads=size_of(heads()), kv_heads=size_of(kv_heads()))
        bias = self._config.flag("attention_bias", False)
        gains = ("q_norm", "k_norm") if request.qk_norm else ()
        return AttentionBlock(
            project=self.projections(
                name,
                {
                    "q_proj": heads(dim * (1 + request.gated)),
                    "k_proj": kv_heads(dim),
                    "v_proj": kv_heads(dim),
                },
                norm=f"{layer}.input_layernorm",
                bias=bias or self._family.qkv_bias,
            ),
            mix=Layer(
                name,
                request,
                lambda: {g: self._vector(f"{name}.{g}.weight", dim) for g in gains},
            ),
            out=self._output(name, "o_proj", heads(dim), bias=bias and not self._family.qkv_bias),
            rope=rope,
        )

    def recurrence(self, layer: str) -> RecurrenceBlock:
        whole, name = self._recurrence, f"{layer}.linear_attn"
        values = partial(self._shard.split, name, whole.value_heads, "value heads")
        keys = partial(self._shard.split_or_share, name, whole.key_heads, "key heads")
        heads, width = values(), values(whole.value_dim)
        channels = end_to_end(keys(whole.key_dim), keys(whole.key_dim), width)
        request = self._resized(whole, key_heads=size_of(keys()), value_heads=size_of(heads))

        def spell() -> Weights:
            taps = (Stored.rows(f"{name}.conv1d.weight", c, 1, whole.conv_width) for c in channels)
            conv = Parameter.stored_as(self._dtype, *taps)
            a_log, dt_bias = (Stored.rows(f"{name}.{key}", heads) for key in ("A_log", "dt_bias"))
            field = attrs.evolve(conv.field, shape=(request.channels, request.conv_width))
            return {
                "conv": attrs.evolve(conv, field=field),
                # These two go through an exponential, and some checkpoints store them wide.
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
            project=self.projections(name, parts, norm=f"{layer}.input_layernorm"),
            mix=Layer(name, request, spell),
            out=self._output(name, "out_proj", width),
        )

    def mlp(self, layer: str) -> MlpBlock:
        name = f"{layer}.mlp"
        inner = self._inner(name, "intermediate_size")
        norm, bias = f"{layer}.post_attention_layernorm", self._config.flag("mlp_bias", False)
        return MlpBlock(
            self._gate_up(name, inner, norm=norm, bias=bias),
            self._output(name, "down_proj", inner, bias=bias),
        )

    def moe(self, layer: str) -> MoeBlock:
        family = self._family
        name = f"{layer}.block_sparse_moe" if family.granite else f"{layer}.mlp"
        experts = self._experts(name)
        router = {"router.layer" if family.granite else "gate": experts.request.experts}
        shared = None
        if family.shared_expert:
            expert = f"{name}.shared_expert"
            inner = self._inner(expert, "shared_expert_intermediate_size")
            (down,) = self.projections(expert, {"down_proj": self.hidden}, inputs=inner)
            shared = MlpBlock(self._gate_up(expert, inner), down)
            router["shared_expert_gate"] = 1
        return MoeBlock(
            norm=self._norm,
            gain=self._vector(f"{layer}.post_attention_layernorm.weight", self.hidden),
            router=self.projections(name, router, only_if_listed=True),
            experts=experts,
            shared=shared,
            alpha=self._alpha,
        )

    def projections(
        self,
        module: str,
        parts: Parts,
        inputs: Extent | None = None,
        norm: str | None = None,
        only_if_listed: bool = False,
        **fusion: Any,
    ) -> Projections:
        """`parts` are in `module`."""
        prefix = f"{module}." if module else ""
        pieces = [
            (prefix + part, outputs, self._quantization.scheme_of(prefix + part, only_if_listed))
            for part, taken in parts.items()
            for outputs in (taken if isinstance(taken, list) else [taken])
        ]
        runs = [list(run) for _, run in groupby(pieces, key=lambda piece: piece[2])]
        if len(runs) > 1:
            fusion.pop("swiglu", None)
        return tuple(self._linear(prefix, run, inputs or self.hidden, norm, fusion) for run in runs)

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
            request = self._gemm_request(
                in_features=size_of(inputs),
                out_features=sum(widths.values()),
                norm=self._norm if norm else None,
                **self._common | scheme.keywords | fusion,
            )

        def spell() -> Weights:
            weights: Weights = {"weight": fuse(request, pieces, inputs)}
            if request.bias:
                biases = (Stored.rows(f"{module}.bias", outputs) for module, outputs, _ in pieces)
                weights["bias"] = Parameter.stored_as(self._dtype, *biases)
            if norm:
                weights["norm"] = self._vector(f"{norm}.weight", request.in_features)
            return weights

        return Linear(name, request, spell, tuple(widths.values()))

    def _gate_up(self, module: str, inner: Extent, **fusion: Any) -> Projections:
        return self.projections(
            module, {"gate_proj": inner, "up_proj": inner}, swiglu=True, **fusion
        )

    def _output(self, module: str, part: str, inputs: Extent, bias: bool = False) -> Linear:
        return self.projections(
            module, {part: self.hidden}, inputs, bias=bias, residual=True, alpha=self._alpha
        )[0]

    def _width(self, key: str) -> int:
        return self._config.count(key, most=MAX_WIDTH)

    def _inner(self, layer: str, key: str) -> Extent:
        return self._shard.split(layer, self._width(key), f"inner values ({key})")

    def _vector(self, name: str, size: int) -> Parameter:
        return Parameter.stored_as(self._dtype, Stored(name, (size,)))

    def _experts(self, module: str) -> Layer[MoeRequest]:
        config, granite, name = self._config, self._family.granite, f"{module}.experts"
        count = config.count(config.spelling("num_experts", "num_local_experts"), most=MAX_EXPERTS)
        inner = self._inner(name, "intermediate_size" if granite else "moe_intermediate_size")
        top_k = config.count("num_experts_per_tok")
        renormalize = self._family.renormalize or config.flag("norm_topk_prob", False)
        with self._blaming(name):
            scheme = DENSE if granite else self._experts_scheme(name, count)
        extents = {"gate_up": (inner, self.hidden), "down": (self.hidden, inner)}
        for cut in extents.values():
            require_clean_cuts(name, scheme, *cut)
        with self._blaming(name):
            request = MoeRequest(
                hidden=self.hidden,
                intermediate=size_of(inner),
                experts=count,
                top_k=top_k,
                renormalize=renormalize,
                **self._common | scheme.keywords,
            )
        wholes = (
            (f"{module}.input_linear.weight", f"{module}.output_linear.weight")
            if granite
            else (f"{name}.gate_up_proj", f"{name}.down_proj")
        )

        def spell() -> Weights:
            return {
                key: bank(request, shape, name, _EXPERT_PARTS[key], scheme, whole, extents[key])
                for (key, shape), whole in zip(request.bank_shapes.items(), wholes, strict=True)
            }

        return Layer(name, request, spell)

    def _experts_scheme(self, module: str, count: int) -> Scheme:
        telling = (
            f"{module}.{expert}.{part}"
            for expert in self._quantization.telling_experts(module, count)
            for parts in _EXPERT_PARTS.values()
            for part in parts
        )
        names = {self._quantization.scheme_of(name): name for name in telling}
        if len(names) > 1:
            found = " and ".join(f"{scheme.format} in {name}" for scheme, name in names.items())
            raise ArchfitError(f"one layer's experts must be stored alike, not as {found}")
        return next(iter(names))

    @contextlib.contextmanager
    def _blaming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except ArchfitError as error:
            raise self._config.refusal(f"{layer}: {error}") from error

    def _heads(self) -> tuple[int, int, int]:
        """How many there are for queries and for keys, and their size."""
        config, family = self._config, self._family
        heads = config.count("num_attention_heads", most=MAX_HEADS)
        usual = None if config.is_null("num_key_value_heads") else family.kv_heads
        kv_heads = config.count("num_key_value_heads", min(usual or heads, heads), most=MAX_HEADS)
        size = config.count("head_dim", family.head_dim or self.hidden // heads, most=MAX_HEAD_DIM)
        if not size:
            raise config.refusal(f"a hidden_size of {self.hidden} is too small for {heads} heads")
        return heads, kv_heads, size

    @cached_property
    def _attention(self) -> tuple[AttentionRequest, Rope]:
        config, family = self._config, self._family
        heads, kv_heads, head_dim = self._heads()
        rope = Rope.read(config, head_dim, family.rotary_share)
        scale = self.multiplier("attention_multiplier") if family.granite else head_dim**-0.5
        gated = family.gated_attention and config.flag("attn_output_gate", True)
        with self._blaming("self_attn"):
            request = AttentionRequest(
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                scale=scale,
                qk_norm=self._norm if family.qk_norm else None,
                rotary_dim=rope.dim,
                gated=gated,
                page_size=PAGE_SIZE,
                max_context=self._max_context,
                **self._common,
            )
        return request, rope

    @cached_property
    def _recurrence(self) -> RecurrenceRequest:
        config = self._config
        sizes: dict[str, Any] = {
            "key_heads": config.count("linear_num_key_heads", most=MAX_HEADS),
            "value_heads": config.count("linear_num_value_heads", most=MAX_HEADS),
            "key_dim": config.count("linear_key_head_dim", most=MAX_HEAD_DIM),
            "value_dim": config.count("linear_value_head_dim", most=MAX_HEAD_DIM),
            "conv_width": config.count("linear_conv_kernel_dim", 4, most=MAX_CONV_WIDTH),
        }
        with self._blaming("linear_attn"):
            return RecurrenceRequest(eps=self._norm.eps, **self._common | sizes)
