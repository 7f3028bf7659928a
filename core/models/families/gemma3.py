"""Gemma 3: a norm after each branch as well as before it, and mostly windowed attention."""

import attrs

from core.checkpoint import Config
from core.models import (
    Attention,
    Decoder,
    Family,
    Mlp,
    PostNorm,
    Rope,
    layer_types,
    sliding_windows,
)
from core.models.blocks import Block, width
from core.models.family import FULL, SLIDING

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
"""transformers' defaults. The released configs leave out whatever equals one."""

_THETAS = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}


def _describe(config: Config) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = Attention.read(config, rope=None, qk_norm=True, scale=scale)
    mlp = PostNorm([gelu_mlp(config)], norm="post_feedforward_layernorm")

    def layer(kind: str, window: int | None) -> list[Block]:
        key, usual = _THETAS[kind]
        older = config.section("rope_scaling").values if kind == FULL else {}
        rope = rope_of(config, kind, attention.head_dim, config.number(key, usual), **older)
        return [normed(attrs.evolve(attention, rope=rope, window=window)), mlp]

    period = config.count("sliding_window_pattern", 6)
    return gemma_decoder(config, [layer(*each) for each in kinds_and_windows(config, period)], 1.0)


def kinds_and_windows(config: Config, period: int) -> list[tuple[str, int | None]]:
    """Unless the config lists them, the last layer of each period is the one without a window."""

    def slides(index: int) -> bool:
        return (index + 1) % period != 0

    kinds = layer_types(config, usual=lambda index: SLIDING if slides(index) else FULL)
    return list(zip(kinds, sliding_windows(config, slides), strict=True))


def rope_of(config: Config, kind: str, head_dim: int, theta: float, /, **older: object) -> Rope:
    """`rope_parameters` has a section for each type of layer. `older` keys override it."""
    sections = config.section("rope_parameters")
    if unknown := sections.values.keys() - _THETAS.keys():
        raise sections.refusal(f"{min(unknown)} is no type of layer")
    values = {
        "rope_parameters": {**sections.section(kind).values, **older},
        "max_position_embeddings": config.count("max_position_embeddings"),
    }
    return Rope.read(Config(values, config.origin), head_dim, usual_theta=theta)


def normed(attention: Attention) -> PostNorm:
    return PostNorm([attention], norm="post_attention_layernorm")


def gelu_mlp(config: Config) -> Mlp:
    for key in ("hidden_activation", "hidden_act"):
        config.choice(key, "gelu_pytorch_tanh")
    return Mlp.read(config, activation="gelu", norm="pre_feedforward_layernorm")


def gemma_decoder(config: Config, layers: list[list[Block]], norm_offset: float) -> Decoder:
    return Decoder.read(
        config,
        layers,
        norm_offset=norm_offset,
        embedding_scale=width(config, "hidden_size") ** 0.5,
        rounds_embedding_scale=True,
        max_context=config.count("max_position_embeddings"),  # It includes the rope's scaling.
        overflows_float16=True,
    )


FAMILY = Family(name="gemma3", describe=_describe)
