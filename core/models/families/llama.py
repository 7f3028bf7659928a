"""Llama, and the many models that are saved under its name."""

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, layer_types


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config)
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    return Decoder.read(config, [[attention, mlp] for _ in layer_types(config)])


FAMILY = Family(name="llama", describe=_describe)
