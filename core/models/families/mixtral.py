"""Mixtral: Mistral with experts in every layer."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Moe, sliding_windows


def _describe(config: Config) -> Decoder:
    config = config.with_defaults({"sliding_window": None})
    attention = Attention.read(config, usual_kv_heads=8, usual_theta=1e6)
    experts = Moe.read(
        config,
        inner_key="intermediate_size",
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    windows = sliding_windows(config, slides=lambda index: True, types_decide=False)
    layers = [(attrs.evolve(attention, window=window), experts) for window in windows]
    return Decoder.read(config, layers, usual_eps=1e-5)


FAMILY = Family(name="mixtral", describe=_describe)
