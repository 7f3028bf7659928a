"""One block's requests and tensor names, read off a config."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.parameters import Parameter, Stored
from core.model.families import Family
from core.model.layers import AttentionBlock, Layer, MlpBlock, MoeBlock, RecurrenceBlock
from core.model.rope import rotary_frequencies
from core.ops import AttentionRequest, GemmRequest, MoeRequest, Norm, RecurrenceRequest

PAGE_SIZE = 16


class BlockReader:
    def __init__(
        self, config: Config, family: Family, dtype: torch.dtype, max_context: int, max_rows: int
    ) -> None:
        self._config, self._family, self._dtype = config, family, dtype
        self._max_context = max_context
        self._common: dict[str, Any] = {"dtype": dtype, "max_rows": max_rows}
        self._norm = Norm(config.number("rms_norm_eps", 1e-6), family.norm_offset)
        self._alpha = self.multiplier("residual_multiplier")
        self.hidden = config.count("hidden_size")

    def multiplier(self, key: str) -> float:
        return self._config.number(key, 1.0) if self._family.granite else 1.0

    def attention(self, layer: str) -> AttentionBlock:
        request, frequencies = self._attention
        name, width = f"{layer}.self_attn", request.heads * request.head_dim
        kv_width = request.kv_heads * request.head_dim
        bias = self._config.flag("attention_bias", False)
        gains = ("q_norm", "k_norm") if request.qk_norm else ()
        return AttentionBlock(
            project=self.projection(
                name,
                {"q_proj": width * (1 + request.gated), "k_proj": kv_width, "v_proj": kv_width},
                norm=f"{layer}.input_layernorm",
                bias=bias or self._family.qkv_bias,
            ),
            mix=Layer(
                name,
                request,
                {g: self._vector(f"{name}.{g}.weight", request.head_dim) for g in gains},
            ),
            out=self._output(name, "o_proj", width, bias=bias and not self._family.qkv_bias),
            frequencies=frequencies,
        )

    def recurrence(self, layer: str) -> RecurrenceBlock:
        config, name = self._config, f"{layer}.linear_attn"
        request = RecurrenceRequest(
            key_heads=config.count("linear_num_key_heads"),
            value_heads=config.count("linear_num_value_heads"),
            key_dim=config.count("linear_key_head_dim"),
            value_dim=config.count("linear_value_head_dim"),
            conv_width=config.count("linear_conv_kernel_dim", 4),
            eps=self._norm.eps,
            **self._common,
        )
        channels, heads = request.channels, request.value_heads
        width = heads * request.value_dim
        conv = Stored(f"{name}.conv1d.weight", (channels, 1, request.conv_width))
        parameters = {
            "conv": attrs.evolve(
                Parameter.stored_as(self._dtype, conv), shape=(channels, request.conv_width)
            ),
            # These two go through an exponential, and some checkpoints store them wide.
            "a_log": Parameter.stored_as(torch.float32, Stored(f"{name}.A_log", (heads,))),
            "dt_bias": Parameter.stored_as(torch.float32, Stored(f"{name}.dt_bias", (heads,))),
            "norm": self._vector(f"{name}.norm.weight", request.value_dim),
        }
        parts = {
            "in_proj_qkv": channels,
            "in_proj_z": width,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
        return RecurrenceBlock(
            project=self.projection(name, parts, norm=f"{layer}.input_layernorm"),
            mix=Layer(name, request, parameters),
            out=self._output(name, "out_proj", width),
        )

    def mlp(self, layer: str) -> MlpBlock:
        name, inner = f"{layer}.mlp", self._config.count("intermediate_size")
        norm, bias = f"{layer}.post_attention_layernorm", self._config.flag("mlp_bias", False)
        return MlpBlock(
            self._gate_up(name, inner, norm=norm, bias=bias),
            self._output(name, "down_proj", inner, bias=bias),
        )

    def moe(self, layer: str) -> MoeBlock:
        config, family = self._config, self._family
        request = MoeRequest(
            hidden=self.hidden,
            intermediate=config.count(
                "intermediate_size" if family.granite else "moe_intermediate_size"
            ),
            experts=config.count(config.spelling("num_experts", "num_local_experts")),
            top_k=config.count("num_experts_per_tok"),
            renormalize=family.renormalize or config.flag("norm_topk_prob", False),
            **self._common,
        )
        name = f"{layer}.block_sparse_moe" if family.granite else f"{layer}.mlp"
        router = {"router.layer" if family.granite else "gate": request.experts}
        shared = None
        if family.shared_expert:
            expert, inner = f"{name}.shared_expert", config.count("shared_expert_intermediate_size")
            down = self.projection(expert, {"down_proj": self.hidden}, inputs=inner)
            shared = MlpBlock(self._gate_up(expert, inner), down)
            router["shared_expert_gate"] = 1
        return MoeBlock(
            norm=self._norm,
            gain=self._vector(f"{layer}.post_attention_layernorm.weight", self.hidden),
            router=self.projection(name, router),
            experts=Layer(f"{name}.experts", request, self._banks(name, request)),
            shared=shared,
            alpha=self._alpha,
        )

    def projection(
        self,
        module: str,
        parts: dict[str, int],
        inputs: int | None = None,
        norm: str | None = None,
        **fusion: Any,
    ) -> Layer[GemmRequest]:
        """One GEMM for all `parts`, which are projections in `module` with their output widths."""
        inputs = inputs or self.hidden
        request = GemmRequest(
            in_features=inputs,
            out_features=sum(parts.values()),
            norm=self._norm if norm else None,
            **self._common | fusion,
        )
        prefix = f"{module}." if module else ""

        def joined(suffix: str, *shape: int) -> Parameter:
            stored = (Stored(f"{prefix}{part}.{suffix}", (n, *shape)) for part, n in parts.items())
            return Parameter.stored_as(self._dtype, *stored)

        parameters = {"weight": joined("weight", inputs)}
        if request.bias:
            parameters["bias"] = joined("bias")
        if norm:
            parameters["norm"] = self._vector(f"{norm}.weight", inputs)
        return Layer(prefix + "+".join(parts), request, parameters)

    def _gate_up(self, module: str, inner: int, **fusion: Any) -> Layer[GemmRequest]:
        return self.projection(
            module, {"gate_proj": inner, "up_proj": inner}, swiglu=True, **fusion
        )

    def _output(
        self, module: str, part: str, inputs: int, bias: bool = False
    ) -> Layer[GemmRequest]:
        return self.projection(
            module, {part: self.hidden}, inputs, bias=bias, residual=True, alpha=self._alpha
        )

    def _vector(self, name: str, size: int) -> Parameter:
        return Parameter.stored_as(self._dtype, Stored(name, (size,)))

    def _banks(self, module: str, request: MoeRequest) -> dict[str, Parameter]:
        """Writers store a bank either whole, or projection by projection for each expert."""

        def bank(whole: str, parts: tuple[str, ...], outputs: int, inputs: int) -> Parameter:
            shape = (request.experts, len(parts) * outputs, inputs)

            def stored(is_stored: Callable[[str], bool]) -> list[Stored]:
                if not is_stored(f"{module}.experts.0.{parts[0]}.weight"):
                    return [Stored(f"{module}.{whole}", shape)]
                return [
                    Stored(f"{module}.experts.{expert}.{part}.weight", (outputs, inputs))
                    for expert in range(request.experts)
                    for part in parts
                ]

            return Parameter(shape, self._dtype, stored)

        gate_up, down = (
            ("input_linear.weight", "output_linear.weight")
            if self._family.granite
            else ("experts.gate_up_proj", "experts.down_proj")
        )
        return {
            "gate_up": bank(gate_up, ("gate_proj", "up_proj"), request.intermediate, self.hidden),
            "down": bank(down, ("down_proj",), self.hidden, request.intermediate),
        }

    @cached_property
    def _attention(self) -> tuple[AttentionRequest, tuple[float, ...]]:
        config, family = self._config, self._family
        heads = config.count("num_attention_heads")
        head_dim = config.count("head_dim", family.head_dim or self.hidden // heads)
        frequencies = rotary_frequencies(config, head_dim, family.rotary_share)
        request = AttentionRequest(
            heads=heads,
            kv_heads=config.count("num_key_value_heads", heads),
            head_dim=head_dim,
            scale=self.multiplier("attention_multiplier") if family.granite else head_dim**-0.5,
            qk_norm=self._norm if family.qk_norm else None,
            rotary_dim=2 * len(frequencies),
            gated=family.gated_attention and config.flag("attn_output_gate", True),
            page_size=PAGE_SIZE,
            max_context=self._max_context,
            **self._common,
        )
        return request, frequencies
