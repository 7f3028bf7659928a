"""Granite: Llama with four multipliers."""

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Mlp, layer_types


def describe(config: Config) -> Decoder:
    attention = Attention.read(config, scale=config.number("attention_multiplier", 1.0))
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    return Decoder.read(
        config,
        [[attention, mlp] for _ in layer_types(config)],
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


GRANITE = Family(name="granite", describe=describe)
