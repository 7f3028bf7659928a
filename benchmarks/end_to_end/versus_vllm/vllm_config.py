"""What vLLM starts with: its environment, and a config in the form of the published checkpoints.

Those in benchmarks/configs have only a language model's shape. vLLM needs the name of its class,
and knows Qwen3.5 only as a part of the multimodal model.
"""

import json
import os
from pathlib import Path
from typing import Any

from benchmarks.common.random_llm import copy_config
from benchmarks.common.settings import shape
from core import ArchfitError

_PLAIN = {
    "gemma4_text": "Gemma4ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "llama": "LlamaForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_WRAPPED = {
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
}
_MULTIMODAL_ROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_OFF_THE_NETWORK = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def environment(packages: Path | None) -> dict[str, str]:
    return _OFF_THE_NETWORK | ({"PYTHONPATH": os.path.abspath(packages)} if packages else {})


def write(config: Path, folder: Path) -> Path:
    folder.mkdir()
    copy_config(config, folder)
    (folder / "config.json").write_text(json.dumps(as_published(shape(config))))
    return folder


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    if "architectures" in config:
        return config
    if kind in _PLAIN:
        return config | {"architectures": [_PLAIN[kind]]}
    if kind not in _WRAPPED:
        raise ArchfitError(f"vLLM needs `architectures` in the config of a {kind} model")
    text = config | {
        "rope_parameters": config["rope_parameters"] | _MULTIMODAL_ROPE,
        "mamba_ssm_dtype": "float32",  # archfit keeps the recurrent state in float32 too.
    }
    wrapper = {
        "architectures": [_WRAPPED[kind]],
        "model_type": kind.removesuffix("_text"),
        "dtype": config["dtype"],
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": text,
    }
    if "quantization_config" in text:
        wrapper["quantization_config"] = text.pop("quantization_config")
    return wrapper
