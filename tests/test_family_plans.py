"""Published models of every family, at full size: real kernels, and the weights that they store."""

import json
import re

import pytest
import torch

import core
from support import ROOT, SHARED, needs_shared
from support.models import write_config

_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024}
_GEMMA3 |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
_DEVSTRAL_ROPE = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e8, "factor": 48.0}
_DEVSTRAL_ROPE |= {"original_max_position_embeddings": 8192, "llama_4_scaling_beta": 0.1}
_DEVSTRAL_ROPE |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def sizes(hidden, intermediate, layers, heads=None, kv_heads=None, head_dim=None, **more):
    """Like a released config, it leaves out what is not given."""
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers")
    keys += ("num_attention_heads", "num_key_value_heads", "head_dim")
    given = zip(keys, (hidden, intermediate, layers, heads, kv_heads, head_dim), strict=True)
    return {key: value for key, value in given if value} | more


PUBLISHED = {
    "gemma-3-4b": {"model_type": "gemma3", "text_config": _GEMMA3 | sizes(2560, 10240, 34)},
    "gemma-3-27b": {
        "model_type": "gemma3",
        "text_config": _GEMMA3 | sizes(5376, 21504, 62, 32, 16, 128, query_pre_attn_scalar=168),
    },
    "phi-4": sizes(5120, 17920, 40, 40, 10, vocab_size=100352, max_position_embeddings=16384)
    | {"model_type": "phi3", "rope_theta": 250000, "rope_scaling": None, "sliding_window": None},
    "Qwen3-Next-80B": sizes(2048, 5120, 48, 16, 2, 256, vocab_size=151936)
    | {"model_type": "qwen3_next", "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "use_sliding_window": False}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "norm_topk_prob": True}
    | {"num_experts": 512, "num_experts_per_tok": 10, "max_position_embeddings": 262144}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "Devstral-Small-2": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "quantization_config": _STATIC_FP8
        | {
            "modules_to_not_convert": [
                "model.vision_tower",
                "model.multi_modal_projector",
                "lm_head",
            ]
        },
        "text_config": sizes(5120, 32768, 40, 32, 8, 128, vocab_size=131072, sliding_window=None)
        | {"model_type": "ministral3", "max_position_embeddings": 393216}
        | {"rope_parameters": _DEVSTRAL_ROPE},
    },
}

FP8, BLOCK_FP8, INT4, NVFP4, MXFP4 = 8, 8 + 32 / 128**2, 4 + 20 / 128, 4.5, 4.25
"""The bits that a stored weight takes, with its share of the scales and zero points."""

_LINEAR, _EXPERTS = r"_proj(_qkv|_z)?\.weight$|experts\.\w+_proj$", r"experts\.\w+_proj$"
_NEMOTRON_DENSE = r"(?!.*(layers\.(4|11|18|25|32|41)\.|\.[qkvo]_proj))"
STORED_AS = {
    "Devstral-Small-2": (_LINEAR, FP8),
    "gpt-oss-20b": (_EXPERTS, MXFP4),
    "gpt-oss-120b": (_EXPERTS, MXFP4),
    "Gemma-4-26B-A4B-NVFP4": (_EXPERTS, NVFP4),
    "Gemma-4-31B-IT-NVFP4": (r"mlp\.\w+_proj", NVFP4),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": (rf"^{_NEMOTRON_DENSE}.*({_LINEAR})", NVFP4),
    "NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": (_LINEAR, NVFP4),
}
"""The quantized tensors of each model that has any."""

SHARED_CONFIGS = [
    *(name for name in STORED_AS if name not in PUBLISHED),
    *("gemma-4-26B-A4B", "Mixtral-8x7B-v0.1", "Qwen3-VL-8B-Instruct"),
]
TOO_LARGE = {
    "gb10": {"Qwen3-Next-80B"},
    "rtx5090": {"gemma-3-27b", "Gemma-4-31B-IT-NVFP4"},
}


def implied_bytes(folder, quantized="$^", bits=16):
    """The size of the language model's tensors, by transformers' account of their shapes."""
    import transformers

    values = json.loads((folder / "config.json").read_text())
    values.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**values)
    auto_model = transformers.AutoModelForCausalLM
    if "text_config" in values:
        auto_model = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = auto_model.from_config(config)
    return sum(
        tensor.numel() * (bits if re.search(quantized, name) else 16) / 8
        for name, tensor in model.named_parameters()
        if not re.search("vision|visual|multi_modal", name)
    )


def require_kernels_and_weights(folder, case, expected):
    for profile in ("b200", "b300", "gb10", "rtx5090"):
        if case in TOO_LARGE.get(profile, ()):
            with pytest.raises(core.ArchfitError, match="does not fit"):
                core.select_backends(folder, device=profile)
            continue
        selection = core.select_backends(folder, device=profile)
        assert [c["op"] for c in selection.to_dict()["choices"] if c["plugin"] == "reference"] == []
        assert selection.cuda_graphs
        assert selection.memory.weight_bytes == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "name", [*PUBLISHED, *(pytest.param(name, marks=needs_shared) for name in SHARED_CONFIGS)]
)
def test_a_published_model(tmp_path, name):
    folder = SHARED / "configs" / name
    if name in PUBLISHED:
        folder = write_config(tmp_path, PUBLISHED[name])
    require_kernels_and_weights(folder, name, implied_bytes(folder, *STORED_AS.get(name, ())))


_INT4 = {"bits": 4, "group_size": 128, "sym": True}
QUANTIZERS = {
    "block fp8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {"modules_to_not_convert": ["lm_head", "in_proj_a", "in_proj_b", "mlp.gate", "self_attn"]},
        BLOCK_FP8,
    ),
    "gptq": (
        {"quant_method": "gptq", "desc_act": False, **_INT4},
        {"dynamic": {"-:.*self_attn.*": {}, "-:.*visual.*": {}, "-:.*mtp.*": {}}},
        INT4,
    ),
    "auto-round": (
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", **_INT4},
        {"extra_config": {".*self_attn.*": {"bits": 16, "data_type": "fp"}}},
        INT4,
    ),
}
"""The settings, exclusions that leave attention dense, and the bits of a weight."""


@pytest.mark.parametrize("has_exclusions", [False, True])
@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("name", ["Qwen3.5-27B-NVFP4", "Qwen3.5-35B-A3B"])
def test_qwen3_5_in_the_common_formats(tmp_path, name, quantizer, has_exclusions):
    settings, exclusions, bits = QUANTIZERS[quantizer]
    values = json.loads((ROOT / "benchmarks/configs" / name / "config.json").read_text())
    settings = settings | exclusions if has_exclusions else settings
    folder = write_config(tmp_path, values | {"quantization_config": settings})
    quantized = rf"^(?!.*self_attn).*({_LINEAR})" if has_exclusions else _LINEAR
    case = (name, quantizer, has_exclusions)
    require_kernels_and_weights(folder, case, implied_bytes(folder, quantized, bits))


@pytest.mark.parametrize("name", ["gemma-3-4b", "Devstral-Small-2"])
def test_rope_scaling_does_not_stretch_a_limit_that_includes_it(tmp_path, name):
    folder = write_config(tmp_path, PUBLISHED[name])
    for wanted in ("auto", 10**7):
        model = core.select_backends(folder, device="b300", max_context=wanted).model
        assert model.max_context == (131072 if "gemma" in name else 393216)
