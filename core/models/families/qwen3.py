"""Qwen3: Qwen2 with a norm on q and k in the place of their biases."""

from core.checkpoint import Config
from core.models import Attention, Decoder, Family
from core.models.families.qwen2 import dense_decoder


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config, usual_kv_heads=32, usual_head_dim=128, qk_norm=True)
    return dense_decoder(config, attention)


FAMILY = Family(name="qwen3", describe=_describe)
