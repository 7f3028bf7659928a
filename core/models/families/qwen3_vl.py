"""The text of Qwen3-VL: Qwen3 without windows. For text, its three rope axes coincide."""

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, layer_types


def _describe(config: Config) -> Decoder:
    attention = Attention.read(
        config, usual_kv_heads=32, usual_head_dim=128, usual_theta=5e5, qk_norm=True
    )
    mlp = Mlp.read(config)
    return Decoder.read(config, [[attention, mlp] for _ in layer_types(config)])


FAMILY = Family(name="qwen3_vl", describe=_describe)
