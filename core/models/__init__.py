"""From a config to a model's layers. It exports what a model family is composed of."""

from core.models.blocks import Attention, GatedDeltaNet, Mamba2, Mlp, Moe, PostNorm
from core.models.family import Decoder, Family, layer_types, sliding_windows
from core.models.rope import Rope

__all__ = [
    "Attention",
    "Decoder",
    "Family",
    "GatedDeltaNet",
    "Mamba2",
    "Mlp",
    "Moe",
    "PostNorm",
    "Rope",
    "layer_types",
    "sliding_windows",
]
