"""From a config to a model's layers. It exports what a model family is composed of."""

from core.models.blocks import Attention, GatedDeltaNet, Mlp, Moe
from core.models.family import Decoder, Family, layer_types, sliding_windows
from core.models.rope import Rope

__all__ = [
    "Attention",
    "Decoder",
    "Family",
    "GatedDeltaNet",
    "Mlp",
    "Moe",
    "Rope",
    "layer_types",
    "sliding_windows",
]
