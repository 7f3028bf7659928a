"""Granite-MoE: Llama's attention, stacked experts, and four multipliers."""

from core.checkpoint import Config
from core.models import Attention, Decoder, Family, Moe, layer_types


def _describe(config: Config) -> Decoder:
    attention = Attention.read(config, scale=config.number("attention_multiplier", 1.0))
    experts = Moe.read(
        config,
        inner_key="intermediate_size",
        module="block_sparse_moe",
        router="router.layer",
        stacked=("input_linear.weight", "output_linear.weight"),
        quantizable=False,
    )
    return Decoder.read(
        config,
        [[attention, experts] for _ in layer_types(config)],
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


FAMILY = Family(name="granitemoe", describe=_describe)
