"""Mistral: Llama with a sliding window, in every layer unless `layer_types` says otherwise."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, sliding_windows


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config, usual_kv_heads=8)
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    windows = sliding_windows(config, slides=lambda index: True)
    return Decoder.read(config, [[attrs.evolve(attention, window=w), mlp] for w in windows])


FAMILY = Family(name="mistral", describe=_describe)
