"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Moe, sliding_windows
from core.ops.layer_ops import CLAMP_LIMIT, CLAMP_SLOPE

_DEFAULTS = {"attention_bias": True, "sliding_window": 128}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _describe(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    if "rope_scaling" not in config and "rope_parameters" not in config:
        config = attrs.evolve(config, values={**config.values, "rope_parameters": _YARN})
    config.require("swiglu_limit", CLAMP_LIMIT)
    config.require("swiglu_alpha", CLAMP_SLOPE)
    attention = Attention.read(
        config, usual_kv_heads=8, usual_head_dim=64, usual_theta=150000.0, sinks=True
    )
    experts = Moe.read(
        config,
        inner_key="intermediate_size",
        activation="clamped",
        router="router",
        router_bias=True,
        biased_stacks=True,
    )
    windows = sliding_windows(config, slides=lambda index: index % 2 == 0)
    layers = [(attrs.evolve(attention, window=window), experts) for window in windows]
    return Decoder.read(config, layers, usual_eps=1e-5, overflows_float16=True)


FAMILY = Family(name="gpt_oss", describe=_describe)
