"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, GatedDeltaNet, Mlp, Moe, layer_types

_FULL, _LINEAR = "full_attention", "linear_attention"

_KIN = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText")
DELTA_NET_CLASSES = tuple(f"{family}GatedDeltaNet" for family in _KIN)
"""transformers' modules that compute this family's Gated DeltaNet.

They go by name, as probing one could compile kernels for minutes.
"""


def _describe(config: Config) -> Decoder:
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    return hybrid_decoder(config, lambda index: mlp, usual_kv_heads=4)


def hybrid_decoder(
    config: Config,
    feed_forward: Callable[[int], Mlp | Moe],
    usual_kv_heads: int,
    interleaved: bool = False,
) -> Decoder:
    def mixer(kind: str) -> Attention | GatedDeltaNet:
        return (
            GatedDeltaNet.read(config, interleaved=interleaved) if kind == _LINEAR else attention()
        )

    def attention() -> Attention:
        return Attention.read(
            config,
            usual_kv_heads=usual_kv_heads,
            usual_head_dim=256,
            usual_rotary_share=0.25,
            qk_norm=True,
            gated=config.flag("attn_output_gate", True),
        )

    period = config.count("full_attention_interval", 4)
    types = layer_types(config, (_FULL, _LINEAR), lambda i: _LINEAR if (i + 1) % period else _FULL)
    layers = [[mixer(kind), feed_forward(index)] for index, kind in enumerate(types)]
    draft_layer = (attention(), feed_forward(0)) if _has_draft_head(config) else None
    return Decoder.read(config, layers, norm_offset=1.0, draft_layer=draft_layer)


def _has_draft_head(config: Config) -> bool:
    """Whether there is one that uses the model's embedding. No value here may refuse the model."""
    values = config.values
    has_own_embedding = values.get("mtp_use_dedicated_embeddings")
    return bool(values.get("mtp_num_hidden_layers")) and not has_own_embedding


FAMILY = Family(name="qwen3_5", describe=_describe)
