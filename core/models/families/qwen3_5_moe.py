"""Qwen3.5-MoE: Qwen3.5 with routed experts and a shared one."""

from core.checkpoint import Config
from core.models import Decoder, Family, Mlp, Moe
from core.models.blocks import width
from core.models.families.qwen3_5 import hybrid_decoder
from core.models.families.qwen3_moe import has_experts


def sparse_decoder(config: Config, renormalize: bool = True, interleaved: bool = False) -> Decoder:
    def feed_forward(index: int) -> Mlp | Moe:
        if not has_experts(config, index):
            return Mlp.read(config)
        shared_inner = width(config, "shared_expert_intermediate_size")
        return Moe.read(config, renormalize=renormalize, shared_inner=shared_inner)

    return hybrid_decoder(config, feed_forward, usual_kv_heads=2, interleaved=interleaved)


FAMILY = Family(name="qwen3_5_moe", describe=sparse_decoder)
