"""Gemma 4 Unified, which has no towers. Its text model is Gemma 4's, with other defaults."""

from core.checkpoint import Config
from core.models import Decoder, Family
from core.models.families import gemma4

_DEFAULTS = {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
}


def _describe(config: Config) -> Decoder:
    return gemma4.FAMILY.describe(config.with_defaults(_DEFAULTS))


FAMILY = Family(name="gemma4_unified", describe=_describe)
