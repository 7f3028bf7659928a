"""Qwen3-Next: Qwen3.5-MoE, with the Gated DeltaNet's projections interleaved by key head."""

from core.checkpoint import Config
from core.models import Decoder, Family
from core.models.families.qwen3_5_moe import sparse_decoder


def _describe(config: Config) -> Decoder:
    config.require("attn_output_gate", True)
    renormalize = config.flag("norm_topk_prob", True)
    return sparse_decoder(config, renormalize=renormalize, interleaved=True)


FAMILY = Family(name="qwen3_next", describe=_describe)
