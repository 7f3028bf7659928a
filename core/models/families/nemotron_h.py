"""Nemotron-H: each layer is one block, mostly Mamba-2 or gateless experts, and has no rope."""

import math
from collections.abc import Callable
from typing import Any

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mamba2, Mlp, Moe
from core.models.blocks import Block, width
from core.models.limits import MAX_EXPERTS, MAX_LAYERS
from core.ops import Norm

_NAMES: dict[str, Any] = {"module": "mixer", "norm": "norm"}
_REQUIRED = {
    **dict.fromkeys(["use_bias", "mamba_proj_bias"], False),
    **dict.fromkeys(["use_conv_bias", "mamba_conv_bias"], True),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts"], 1),
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
}
_UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as JSON, and as transformers writes


def _mamba(config: Config) -> Mamba2:
    for key in ("time_step_limit", "mamba_dt_limit"):
        if key in config and config.values[key] not in _UNLIMITED:
            raise config.refusal(f"{config.quote(key)} is not supported; [0, Infinity] is")
    return Mamba2.read(config)


def _attention(config: Config) -> Attention:
    return Attention.read(config, usual_kv_heads=8, usual_head_dim=128, rope=None, **_NAMES)


def _mlp(config: Config) -> Mlp:
    return Mlp.read(config, activation="relu2", **_NAMES)


def _experts(config: Config) -> Moe:
    return Moe.read(
        config,
        experts=config.count("n_routed_experts", most=MAX_EXPERTS),
        activation="relu2",
        renormalize=config.flag("norm_topk_prob", True),
        routed_scale=config.number("routed_scaling_factor", 1.0),
        latent=width(config, "moe_latent_size") if "moe_latent_size" in config else None,
        selection_bias="gate.e_score_correction_bias",
        shared_inner=width(config, "moe_shared_expert_intermediate_size"),
        shared="shared_experts",
        shared_gate=None,
        stacked=("experts.up_proj", "experts.down_proj"),
        **_NAMES,
    )


_BLOCKS: dict[str, Callable[[Config], Block]] = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["*", "attention", "full_attention"], _attention),
    **dict.fromkeys(["-", "mlp"], _mlp),
    **dict.fromkeys(["E", "moe"], _experts),
}
"""By a layer's letter in `hybrid_override_pattern`, or its older or newer name in a list."""


def _describe(config: Config) -> Decoder:
    for key, value in _REQUIRED.items():
        config.require(key, value)
    listed = config.items(config.spelling("layers_block_type", "layer_types"), str)
    kinds = listed or list(config.text("hybrid_override_pattern"))
    if not 0 < len(kinds) <= MAX_LAYERS:
        raise config.refusal(f"it lists {len(kinds)} layers, and 1 to {MAX_LAYERS} are supported")
    if unknown := set(kinds) - _BLOCKS.keys():
        raise config.refusal(f"the layer type {min(unknown)!r} is not supported in this family")
    blocks = {kind: _BLOCKS[kind](config) for kind in dict.fromkeys(kinds)}
    norm = Norm(config.number("layer_norm_epsilon", 1e-5))
    return Decoder.read(config, [[blocks[kind]] for kind in kinds], norm=norm)


FAMILY = Family(name="nemotron_h", describe=_describe)
