"""Phi-3 and Phi-4: Llama with its projections stored fused, and any window in every layer."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, sliding_windows


def _describe(config: Config) -> Decoder:
    config = config.with_defaults({"sliding_window": None})
    config.require("attention_bias", False)
    attention = Attention.read(config, usual_rotary_share=1.0, fused="qkv_proj")
    mlp = Mlp.read(config, fused="gate_up_proj")
    windows = sliding_windows(config, slides=lambda index: True, types_decide=False)
    layers = [(attrs.evolve(attention, window=window), mlp) for window in windows]
    return Decoder.read(config, layers, usual_eps=1e-5)


FAMILY = Family(name="phi3", describe=_describe)
