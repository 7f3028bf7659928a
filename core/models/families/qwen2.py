"""Qwen2 and Qwen2.5: biases on q, k and v, and an optional window in the upper layers."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, sliding_windows


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config, usual_kv_heads=32, qkv_bias=True, out_bias=False)
    return dense_decoder(config, attention)


def dense_decoder(config: Config, attention: Attention) -> Decoder:
    is_enabled = config.flag("use_sliding_window", False)

    def slides(index: int) -> bool:
        return is_enabled and index >= config.count("max_window_layers", 28, least=0)

    windows = sliding_windows(config, slides, types_decide=is_enabled)
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    return Decoder.read(config, [[attrs.evolve(attention, window=w), mlp] for w in windows])


FAMILY = Family(name="qwen2", describe=_describe)
