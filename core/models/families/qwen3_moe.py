"""Qwen3-MoE: Qwen3 with experts in some or all layers, and a window in all or none."""

import attrs

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, Moe, sliding_windows


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config, usual_kv_heads=4, qk_norm=True)
    is_enabled = config.flag("use_sliding_window", False)
    windows = sliding_windows(config, slides=lambda index: is_enabled, types_decide=False)

    def feed_forward(index: int) -> Mlp | Moe:
        if not has_experts(config, index):
            return Mlp.read(config)
        return Moe.read(config, renormalize=config.flag("norm_topk_prob", False))

    layers = [[attrs.evolve(attention, window=w), feed_forward(i)] for i, w in enumerate(windows)]
    return Decoder.read(config, layers)


def has_experts(config: Config, index: int) -> bool:
    is_dense = index in config.items("mlp_only_layers", int)
    return not is_dense and (index + 1) % config.count("decoder_sparse_step", 1) == 0


FAMILY = Family(name="qwen3_moe", describe=_describe)
