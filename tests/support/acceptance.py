"""Third-party checkpoints, and the logits that they must give."""

import json

from safetensors.torch import load_file

from support import SHARED, relative_error
from support.models import stepwise_logits

UNQUANTIZED = [
    f"{name}-bf16"
    for name in ("llama", "qwen3", "qwen3-yarn", "qwen3_5", "qwen3_5_moe", "qwen3_moe")
]
INT4 = ["llama-awq-autoawq", "qwen3_moe-awq-autoawq", "qwen3-w4a16-compressed-tensors"]
NVFP4 = ["qwen3-nvfp4-modelopt"] + [f"{m}-nvfp4-compressed-tensors" for m in ("qwen3", "qwen3_moe")]
GPTQ = ["qwen3-gptq-gptqmodel", "llama-gptq-actorder", "qwen3-autoround"]
BLOCK_FP8 = ["qwen3-fp8-block"]
MORE_FAMILIES = [
    "gpt_oss-mxfp4",
    *(f"{name}-bf16" for name in ("gemma3", "gemma4", "qwen3_next", "nemotron_h", "phi3")),
]
SUPPORTED = [SHARED / "checkpoints" / name for name in UNQUANTIZED + INT4 + NVFP4]


def acceptance(name):
    """The folder, its tokens, their logits, and the bfloat16 noise floor."""
    expected = SHARED / "checkpoints" / "expected" / name
    tensors = load_file(f"{expected}.safetensors")
    floor = json.loads(expected.with_name(f"{name}.json").read_text())["bf16_floor"]
    return SHARED / "checkpoints" / name, tensors["input_ids"][0].tolist(), tensors["logits"], floor


def over_the_floor(llm, tokens, expected, floor):
    """The errors of prefill, decode and batched decode, in noise floors."""
    prefill, (decode,) = llm.logits(tokens), stepwise_logits(llm, [tokens], 1)
    batched = stepwise_logits(llm, [tokens] * 3, 1)[2]
    return [relative_error(logits, expected) / floor for logits in (prefill, decode, batched)]


def require_twice_the_floor(llm, tokens, expected, floor, record_property):
    floors = over_the_floor(llm, tokens, expected, floor)
    record_property("prefill, decode and batched decode over the floor", floors)
    assert all(error < 2 for error in floors)
