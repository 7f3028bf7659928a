"""Tiny Qwen3.5 checkpoints with a draft head, whose bits are the same on every machine."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.end_to_end.versus_vllm.vllm_config import as_published

VOCABULARY = 256

# The heads have their published widths, for which vLLM has kernels.
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "mtp_num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
CONFIGS: dict[str, dict[str, Any]] = {
    "dense": _COMMON
    | {"model_type": "qwen3_5_text", "intermediate_size": 512, "tie_word_embeddings": True},
    "moe": _COMMON
    | {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    | {"tie_word_embeddings": False},
}


class RandomModel(nn.Module):
    """transformers has no draft head, but it has its parts. They have the checkpoint's names."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config, width = config, config["hidden_size"]
        self.model = nn.ModuleDict({"language_model": _decoder(config)})
        self.mtp = _decoder(config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
        del self.mtp.embed_tokens
        self.mtp.fc = nn.Linear(2 * width, width, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            self.mtp.add_module(name, type(self.mtp.norm)(width, config["rms_norm_eps"]))
        if not config["tie_word_embeddings"]:
            self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for name, parameter in self.eval().requires_grad_(False).named_parameters():
            parameter.copy_(_random(name, parameter))

    def draft_logits(self, tokens: list[int], drafts: list[int]) -> Tensor:
        """The logits from which each draft is chosen, given the ones before it."""
        decoder: Any = self.model["language_model"]
        output = getattr(self, "lm_head", decoder.embed_tokens).weight
        ids = torch.tensor([tokens + drafts])
        following = self.mtp.pre_fc_norm_embedding(decoder.embed_tokens(ids[:, 1:]))
        hidden = decoder(ids[:, : len(tokens)], use_cache=False).last_hidden_state[:, :-1]
        for _ in drafts:
            pairs = following[:, : hidden.shape[1]], self.mtp.pre_fc_norm_hidden(hidden)
            drafted = self.mtp(inputs_embeds=self.mtp.fc(torch.cat(pairs, -1)), use_cache=False)
            hidden = torch.cat([hidden, drafted.last_hidden_state[:, -1:]], 1)
        logits: Tensor = hidden[0, -len(drafts) :] @ output.T
        return logits.float()

    def in_bfloat16(self) -> "RandomModel":
        """A copy as transformers would load it, which keeps the rotary frequencies in float32."""
        model = RandomModel(self.config)
        for parameter in model.parameters():
            parameter.data = parameter.bfloat16()
        return model

    def save(self, folder: Path) -> str:
        """Return a digest of the weights."""
        tensors = {name: value.bfloat16() for name, value in sorted(self.state_dict().items())}
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(as_published(self.config)))
        values = torch.cat([tensor.flatten() for tensor in tensors.values()])
        return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()


def _decoder(config: dict[str, Any]) -> Any:
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    return transformers.AutoModel.from_config(settings, dtype=torch.float32)


def _random(name: str, like: Tensor) -> Tensor:
    """A hash gives the values, since torch's generators differ between machines and versions.

    Nothing stays at a neutral 0 or 1, where leaving it out would not show.
    """
    noise = bytearray(hashlib.shake_128(name.encode()).digest(like.numel()))
    values = torch.frombuffer(noise, dtype=torch.int8).view(like.shape) / 74  # Their spread is 1.
    if like.dim() > 1:
        values *= like.shape[-1] ** -0.5
    elif name.endswith("A_log"):
        values -= 2
    else:  # Only the recurrence's norm scales by w. The others scale by 1 + w.
        values = 0.3 * values + name.endswith("linear_attn.norm.weight")
    return values.bfloat16()
