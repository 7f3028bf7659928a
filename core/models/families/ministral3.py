"""Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow past the trained context."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, Rope, sliding_windows
from core.models.rope import rope_section

_GROWTH = "llama_4_scaling_beta"


def _describe(config: Config) -> Decoder:
    config = config.with_defaults({"sliding_window": None})
    section = rope_section(config)
    attention = Attention.read(
        config,
        usual_kv_heads=8,
        usual_head_dim=128,
        rope=None,
        query_growth=section.number(_GROWTH, least=0),
        query_period=section.count("original_max_position_embeddings"),
    )
    rope = Rope.read(config, attention.head_dim, family_keys=[_GROWTH, "max_position_embeddings"])
    windows = sliding_windows(config, slides=lambda index: True, types_decide=False)
    mlp = Mlp.read(config)
    layers = [(attrs.evolve(attention, rope=rope, window=window), mlp) for window in windows]
    return Decoder.read(config, layers, usual_eps=1e-5)


FAMILY = Family(name="ministral3", describe=_describe)
