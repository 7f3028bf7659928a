"""The built-in model families, one in each module."""

from core.models.families import (
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granite_moe,
    llama,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
)

FAMILIES = [
    module.FAMILY
    for module in (
        *(llama, mistral, mistral3, ministral3, mixtral),
        *(qwen2, qwen3, qwen3_moe, qwen3_vl, qwen3_next, qwen3_5, qwen3_5_moe),
        *(gemma3, gemma4, gemma4_unified, gpt_oss, granite_moe, nemotron_h, phi3),
    )
]
