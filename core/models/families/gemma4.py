"""Gemma 4: Gemma 3 with wider heads in its global layers, and optionally experts beside the MLP."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Moe, PostNorm
from core.models.blocks import Block
from core.models.families import gemma3
from core.models.family import FULL, SLIDING
from core.models.limits import MAX_HEAD_DIM, MAX_HEADS

_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}


def _describe(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    config.require("hidden_size_per_layer_input", 0)  # the small models' embeddings for each layer
    config.require("rope_scaling", None)
    config.choice("use_bidirectional_attention", "vision")  # Only images' tokens look ahead.
    layers = gemma3.kinds_and_windows(config, period=6)
    layers[-1] = (FULL, None)  # whatever the config says, as in transformers
    feed_forward = _feed_forward(config)
    blocks: list[list[Block]] = [
        [gemma3.normed(_attention(config, index, kind, window)), feed_forward]
        for index, (kind, window) in enumerate(layers)
    ]
    cap = config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None
    return attrs.evolve(gemma3.gemma_decoder(config, blocks, norm_offset=0.0), logit_cap=cap)


def _attention(config: Config, index: int, kind: str, window: int | None) -> Attention:
    values_from_keys = kind == FULL and config.flag("attention_k_eq_v", False)
    attention = Attention.read(
        config.under(_own_sizes(config, index, kind)),
        rope=None,
        scale=1.0,
        window=window,
        qk_norm=True,
        v_norm=True,
        values_from_keys=values_from_keys,
    )
    return attrs.evolve(attention, rope=gemma3.rope_of(config, kind, attention.head_dim, 1e4))


def _own_sizes(config: Config, index: int, kind: str) -> Config:
    """Released configs give the global layers' sizes, and transformers saves each layer's."""
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        if strays := [key for key in layers.values if not key.isdecimal()]:
            raise layers.refusal(f"{strays[0]!r} is no layer's number")
        padded = (key for key in layers.values if key.lstrip("0") == str(index).lstrip("0"))
        own = layers.section(next(padded, str(index)))
        if unknown := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.refusal(f"{own.quote(min(unknown))} is not supported for a single layer")
        return own
    sizes = {}
    if kind == FULL:
        sizes["head_dim"] = config.count("global_head_dim", 512, most=MAX_HEAD_DIM)
        if "num_global_key_value_heads" in config and config.flag("attention_k_eq_v", False):
            kv_heads = config.count("num_global_key_value_heads", most=MAX_HEADS)
            sizes["num_key_value_heads"] = kv_heads
    return Config(sizes, config.origin)


def _feed_forward(config: Config) -> PostNorm:
    branches: list[Block] = [mlp := gemma3.gelu_mlp(config)]
    if config.flag("enable_moe_block", False):
        experts = Moe.read(
            config,
            inner_key=config.spelling("moe_intermediate_size", "expert_intermediate_size"),
            top_k=config.count("top_k_experts"),
            activation="gelu",
            module="",
            norm="pre_feedforward_layernorm_2",
            router="router.proj",
            router_norm="router.scale",
            expert_scales="router.per_expert_scale",
        )
        branches = [
            PostNorm([mlp], norm="post_feedforward_layernorm_1"),
            PostNorm([experts], norm="post_feedforward_layernorm_2"),
        ]
    return PostNorm(branches, norm="post_feedforward_layernorm", stream_scale="layer_scalar")


FAMILY = Family(name="gemma4", describe=_describe)
