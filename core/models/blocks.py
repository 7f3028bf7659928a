"""The blocks that families are composed of: their sizes, and the names of their tensors.

Each block norms the residual stream, and adds its result to it. Names are relative to the layer.
A block knows nothing of dtypes, quantization or ranks. Its `read` takes the sizes from
transformers' usual keys, and passes further keywords on as fields.
"""

from typing import Any, Self

import attrs

from core.checkpoint.config import Config
from core.models.limits import MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH
from core.models.rope import Rope


@attrs.frozen(kw_only=True)
class Attention:
    """Causal grouped-query attention with rotary embeddings."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float | None = None
    """What the scores are multiplied by. None is 1 / sqrt(head_dim)."""

    window: int | None = None
    qk_norm: bool = False
    """Whether `q_norm` and `k_norm` are applied to each head."""

    gated: bool = False
    """Whether each head of q is followed by a sigmoid gate for that head's output."""

    qkv_bias: bool = False
    out_bias: bool = False
    module: str = "self_attn"
    norm: str = "input_layernorm"
    projections: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")

    @classmethod
    def read(
        cls,
        config: Config,
        *,
        usual_kv_heads: int | None = None,
        usual_head_dim: int | None = None,
        usual_rotary_share: float = 1.0,
        **fields: Any,
    ) -> Self:
        """The `usual_` values are the family's defaults, for keys that a config leaves out."""
        hidden = width(config, "hidden_size")
        heads = config.count("num_attention_heads", most=MAX_HEADS)
        usual = None if config.is_null("num_key_value_heads") else usual_kv_heads
        kv_heads = config.count("num_key_value_heads", min(usual or heads, heads), most=MAX_HEADS)
        head_dim = config.count("head_dim", usual_head_dim or hidden // heads, most=MAX_HEAD_DIM)
        if not head_dim:
            raise config.refusal(f"a hidden_size of {hidden} is too small for {heads} heads")
        bias = config.flag("attention_bias", False)
        rope = Rope.read(config, head_dim, usual_rotary_share)
        fields = {"qkv_bias": bias, "out_bias": bias} | fields
        return cls(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope, **fields)


@attrs.frozen(kw_only=True)
class GatedDeltaNet:
    """Linear attention by the gated delta rule, with Qwen3.5's names for its tensors."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    module: str = "linear_attn"
    norm: str = "input_layernorm"

    @classmethod
    def read(cls, config: Config, **fields: Any) -> Self:
        return cls(
            key_heads=config.count("linear_num_key_heads", most=MAX_HEADS),
            value_heads=config.count("linear_num_value_heads", most=MAX_HEADS),
            key_dim=config.count("linear_key_head_dim", most=MAX_HEAD_DIM),
            value_dim=config.count("linear_value_head_dim", most=MAX_HEAD_DIM),
            conv_width=config.count("linear_conv_kernel_dim", 4, most=MAX_CONV_WIDTH),
            **fields,
        )


@attrs.frozen(kw_only=True)
class Mlp:
    """down(silu(gate(x)) * up(x))"""

    inner: int
    bias: bool = False
    module: str = "mlp"
    norm: str = "post_attention_layernorm"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @classmethod
    def read(cls, config: Config, **fields: Any) -> Self:
        return cls(inner=width(config, "intermediate_size"), **fields)


@attrs.frozen(kw_only=True)
class Moe:
    """A softmax router over SwiGLU experts."""

    experts: int
    top_k: int
    inner: int
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    shared_inner: int | None = None
    """The width of `shared_expert`, which every token takes, through `shared_expert_gate`."""

    module: str = "mlp"
    norm: str = "post_attention_layernorm"
    router: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The names within each `experts.N`."""

    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The two tensors of a checkpoint that stores all experts together."""

    quantizable: bool = True
    """False if the experts are not linear layers, which means that quantizers leave them alone."""

    @classmethod
    def read(cls, config: Config, inner_key: str = "moe_intermediate_size", **fields: Any) -> Self:
        count_key = config.spelling("num_experts", "num_local_experts")
        return cls(
            experts=config.count(count_key, most=MAX_EXPERTS),
            inner=width(config, inner_key),
            top_k=config.count("num_experts_per_tok"),
            **fields,
        )


Block = Attention | GatedDeltaNet | Mlp | Moe


def width(config: Config, key: str) -> int:
    return config.count(key, most=MAX_WIDTH)
