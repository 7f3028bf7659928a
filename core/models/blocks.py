"""The blocks that families are composed of: their sizes, and the names of their tensors.

Each block norms the residual stream, and adds its result to it. Names are relative to the layer.
A block knows nothing of dtypes, quantization or ranks. Its `read` takes the sizes from
transformers' usual keys, and passes further keywords on as fields.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import attrs

from core.checkpoint.config import Config
from core.models.limits import MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH
from core.models.rope import USUAL_THETA, Rope
from core.ops.layer_ops import Activation, known_activation


@attrs.frozen(kw_only=True)
class Attention:
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float | None = None
    """What the scores are multiplied by. None is 1 / sqrt(head_dim)."""

    window: int | None = None
    qk_norm: bool = False
    """Whether `q_norm` and `k_norm` are applied to each head."""

    v_norm: bool = False
    """Whether each head of v is normed, without a weight."""

    values_from_keys: bool = False
    """Whether v has no projection, and is k as that is before its norm and rope."""

    gated: bool = False
    """Whether each head of q is followed by a sigmoid gate for that head's output."""

    sinks: bool = False
    """Whether the tensor `sinks` has a logit for each head, which joins that head's softmax."""

    query_growth: float = 0.0
    query_period: int = 1
    """q is multiplied by 1 + query_growth * ln(1 + position // query_period)."""

    qkv_bias: bool = False
    out_bias: bool = False
    module: str = "self_attn"
    norm: str = "input_layernorm"
    projections: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj")
    fused: str | None = None
    """The one projection that holds [q | k | v], if they are stored together."""

    @classmethod
    def read(
        cls,
        config: Config,
        *,
        usual_kv_heads: int | None = None,
        usual_head_dim: int | None = None,
        usual_rotary_share: float | None = None,
        usual_theta: float = USUAL_THETA,
        **fields: Any,
    ) -> Self:
        """The `usual_` values are the family's defaults, for keys that a config leaves out.

        Without a `usual_rotary_share`, the family always rotates whole heads.
        """
        hidden = width(config, "hidden_size")
        heads = config.count("num_attention_heads", most=MAX_HEADS)
        usual = None if config.is_null("num_key_value_heads") else usual_kv_heads
        kv_heads = config.count("num_key_value_heads", min(usual or heads, heads), most=MAX_HEADS)
        head_dim = config.count("head_dim", usual_head_dim or hidden // heads, most=MAX_HEAD_DIM)
        if not head_dim:
            raise config.refusal(f"a hidden_size of {hidden} is too small for {heads} heads")
        bias = config.flag("attention_bias", False)
        if "rope" not in fields:
            fields["rope"] = Rope.read(config, head_dim, usual_rotary_share, usual_theta)
        fields = {"qkv_bias": bias, "out_bias": bias} | fields
        return cls(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **fields)


@attrs.frozen(kw_only=True)
class GatedDeltaNet:
    """Linear attention by the gated delta rule, with Qwen3.5's names for its tensors."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    interleaved: bool = False
    """Whether its projections are Qwen3-Next's `in_proj_qkvz` and `in_proj_ba`, by key head."""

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
class Mamba2:
    """A Mamba-2 mixer, with the names that its authors gave its tensors."""

    heads: int
    head_dim: int
    groups: int
    """How many B and C there are. Neighbouring heads share them."""

    state_size: int
    conv_width: int = 4
    module: str = "mixer"
    norm: str = "norm"

    @classmethod
    def read(cls, config: Config, **fields: Any) -> Self:
        def count(key: str, synonym: str, default: int, most: int) -> int:
            return config.count(config.spelling(key, synonym), default, most=most)

        return cls(
            heads=config.count("mamba_num_heads", most=MAX_HEADS),
            head_dim=config.count("mamba_head_dim", most=MAX_HEAD_DIM),
            groups=count("n_groups", "mamba_n_groups", 8, MAX_HEADS),
            state_size=config.count("ssm_state_size", most=MAX_HEAD_DIM),
            conv_width=count("conv_kernel", "mamba_d_conv", 4, MAX_CONV_WIDTH),
            **fields,
        )


@attrs.frozen(kw_only=True)
class Mlp:
    """down(activation(gate(x), up(x))). With a gateless activation, gate's name goes unused."""

    inner: int
    activation: Activation = attrs.field(default="silu", validator=known_activation)
    bias: bool = False
    module: str = "mlp"
    norm: str = "post_attention_layernorm"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: str | None = None
    """The one projection that holds [gate | up], if they are stored together."""

    @classmethod
    def read(cls, config: Config, **fields: Any) -> Self:
        return cls(inner=width(config, "intermediate_size"), **fields)


@attrs.frozen(kw_only=True)
class Moe:
    """A router over experts, each of which is like an `Mlp`."""

    experts: int
    top_k: int
    inner: int
    activation: Activation = attrs.field(default="silu", validator=known_activation)
    router_bias: bool = False
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    routed_scale: float = 1.0
    """What the routed experts' sum is multiplied by."""

    latent: int | None = None
    """The routed experts' width, if they lie between `fc1_latent_proj` and `fc2_latent_proj`."""

    shared_inner: int | None = None
    """The width of the `shared` expert, which every token takes."""

    module: str = "mlp"
    norm: str = "post_attention_layernorm"
    router: str = "gate"
    router_norm: str | None = None
    """The weight of the router's own norm, if it has one. It then also divides by sqrt(hidden)."""

    selection_bias: str | None = None
    """If named, probabilities are sigmoids and not a softmax, and are ranked with this added."""

    expert_scales: str | None = None
    """A tensor with a factor for each expert's result."""

    shared: str = "shared_expert"
    shared_gate: str | None = "shared_expert_gate"
    """The projection whose sigmoid multiplies the shared expert's result, if there is one."""

    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The names within each `experts.N`."""

    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The two tensors of a checkpoint that stores all experts together."""

    biased_stacks: bool = False
    """Whether they are gpt-oss's: each with a bias, transposed, and gate and up alternating."""

    quantizable: bool = True
    """False if the experts are not linear layers, which means that quantizers leave them alone."""

    @classmethod
    def read(cls, config: Config, inner_key: str = "moe_intermediate_size", **fields: Any) -> Self:
        if "experts" not in fields:
            count_key = config.spelling("num_experts", "num_local_experts")
            fields["experts"] = config.count(count_key, most=MAX_EXPERTS)
        if "top_k" not in fields:
            fields["top_k"] = config.count("num_experts_per_tok")
        return cls(inner=width(config, inner_key), **fields)


@attrs.frozen
class PostNorm:
    """Norms the sum of its blocks' results, before that is added to the residual stream.

    Each of the blocks reads the stream as it was before any of them.
    """

    blocks: "tuple[Block, ...]" = attrs.field(converter=tuple["Block", ...])
    norm: str = attrs.field(kw_only=True)
    stream_scale: str | None = attrs.field(default=None, kw_only=True)
    """A tensor of one number, by which the whole residual stream is then multiplied."""


Block = Attention | GatedDeltaNet | Mamba2 | Mlp | Moe | PostNorm


def flattened(blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks, each followed by any that it holds."""
    for block in blocks:
        yield block
        yield from flattened(block.blocks) if isinstance(block, PostNorm) else ()


def width(config: Config, key: str) -> int:
    return config.count(key, most=MAX_WIDTH)
