"""A quantization config that contradicts its tensors gets an error that names both."""

import pytest
import torch

import core
from support.models import edit_json
from support.writers import (
    AUTO_ROUND,
    BLOCK_FP8,
    GPTQ,
    STATIC_FP8,
    compressed_tensors,
    edit_tensors,
    quantize_checkpoint,
)


def setting(name, value):
    def edit(tensors):
        tensor = tensors[f"model.layers.1.mlp.experts.4.up_proj.{name}"]
        tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).view(-1)[3] = value

    return edit


INT4 = {"num_bits": 4, "group_size": 32}
CONTRADICTIONS = [
    (
        "gptq int4",
        GPTQ | {"dynamic": {"-:.*attn.*": {}}},
        r"lacks .*q_proj\.weight; .* qweight.*\(quantization_config in .* leaves that module unq",
    ),
    (
        "qwen fp8_block",
        BLOCK_FP8 | {"modules_to_not_convert": ["mlp.experts"]},
        r"0\.gate_proj\.weight is F8_E4M3, .*\(quantization_config in .* leaves that module unq",
    ),
    (
        "gptq int4",
        {"quant_method": "awq", "group_size": 32},
        r"qweight has shape .* quant_method 'awq', group_size 32",
    ),
    (
        "compressed-tensors int4",
        compressed_tensors("pack-quantized", INT4 | {"symmetric": True}),
        r"weight_zero_point has other zero points than 8 .* symmetric is true",
    ),
    ("gptq int4", GPTQ | {"sym": True}, r"qzeros has other zero points than 8 .* sym is true"),
    ("gptq int4", GPTQ | {"group_size": 16}, r"scales has shape \[4, 128\], .* group_size 16"),
    ("gptq int4", BLOCK_FP8, r"lacks .*q_proj\.weight; .* qweight.* quant_method 'fp8'"),
    ("gptq int4_act_order", GPTQ, r"q_proj\.g_idx does not list .* desc_act False"),
    (
        "gptq int4_act_order",
        GPTQ | {"desc_act": True, "meta": {"static_groups": True}},
        r"g_idx does not list consecutive groups of 32",
    ),
    (
        "compressed-tensors int4_act_order",
        compressed_tensors("pack-quantized", INT4 | {"actorder": "weight"}),
        r"weight_g_idx does not list .* actorder 'weight'",
    ),
    (
        "auto-round int4",
        GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"},
        r"qzeros has other zero points than 8 \(stored as 8\).* checkpoint_format 'gptq_v2'",
    ),
    ("auto-round int4", GPTQ | {"desc_act": True}, r"lacks .*q_proj\.g_idx.* desc_act True"),
    ("auto-round int4 as awq", AUTO_ROUND, r"qweight has shape .* no packing_format"),
    (
        "qwen fp8_block",
        BLOCK_FP8 | {"weight_block_size": [128, 128]},
        r"weight_scale_inv has shape \[3, 4\], .* weight_block_size \[128, 128\]",
    ),
    ("qwen fp8_block", STATIC_FP8, r"weight_scale_inv has shape .* no weight_block_size"),
    ("deepseek fp8_block in bytes", BLOCK_FP8, r"weight_scale_inv is U8, .* no scale_fmt"),
    ("autofp8 fp8 dynamic", STATIC_FP8, r"lacks .*input_scale.* activation_scheme 'static'"),
    *(
        ("gptq int4_act_order", setting("g_idx", stray), r"4\.up_proj\.g_idx does not give every")
        for stray in (-1, 4, 2**31 - 1)
    ),
    ("gptq int4", setting("g_idx", 1), r"experts\.4\.up_proj\.g_idx does not list"),
    ("qwen fp8_block", setting("weight_scale_inv", torch.nan), r"4\.up_proj\.\w+ holds a NaN"),
    ("deepseek fp8_block in bytes", setting("weight_scale_inv", 255), r"4\.up_proj.* holds a NaN"),
    ("compressed-tensors mxfp4", setting("weight_scale", 255), r"4\.up_proj\.\w+ holds a NaN"),
]


@pytest.mark.parametrize(("writer", "change", "message"), CONTRADICTIONS)
def test_tensors_that_contradict_the_config(tmp_path, writer, change, message):
    quantize_checkpoint("qwen3_moe", tmp_path, writer, ["lm_head"])
    if callable(change):
        edit_tensors(tmp_path, change)
    else:
        change = change | {"ignore": ["lm_head"]}
        edit_json(tmp_path / "config.json", quantization_config=change)
    with pytest.raises(core.ArchfitError, match=message):
        core.LLM(tmp_path, device="cpu")
