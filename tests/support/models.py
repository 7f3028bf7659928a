"""Tiny random checkpoints written by transformers, which is also their oracle."""

import contextlib
import itertools
import json

import tokenizers
import torch

from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence
from core.ops.load import ReferenceLoad

_BASE = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
}
_HYBRID = {
    "head_dim": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR_ROPE = {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3_ROPE},
    "mistral": {"head_dim": 48, "sliding_window": 256, "rope_parameters": _LINEAR_ROPE},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}
# The shape of Qwen3.5-4B.
FOUR_B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


# Families that are not built in.
OTHER_CONFIGS = {
    "granite": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
    },
    "gemma3_text": {"head_dim": 32, "sliding_window": 8},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"pad_token_id": None},
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "gpt_oss": {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "hidden_act": "gelu", "pad_token_id": 0},
}
_WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
# Wide enough for Hopper's own kernels, and for matrices to outweigh all that is added to them.
WIDE_CONFIGS = {
    "wide_llama": _WIDE | {"model_type": "llama"},
    "wide_hybrid": _HYBRID
    | {"model_type": "qwen3_5_text", "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "wide_moe": _WIDE | _EXPERTS | {"model_type": "qwen3_moe", "moe_intermediate_size": 512},
}


def write_checkpoint(family, folder, **changes):
    """Gives the transformers model that was saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = (CONFIGS | OTHER_CONFIGS | WIDE_CONFIGS)[family]
    config = AutoConfig.for_model(**{"model_type": family} | _BASE | settings | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.requires_grad_(False).named_parameters():
        # Nothing stays at a neutral 0 or 1, where leaving it out would not show.
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            parameter.copy_(noise - 2)
        else:
            parameter.add_(noise * 0.3)
    model.save_pretrained(folder)
    return model


def write_config(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def write_tokenizer(folder):
    """Token 7 is the word "w7", with its leading space as SentencePiece models have it."""
    vocabulary = {f"\u2581w{index}": index for index in range(_BASE["vocab_size"])}
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "\u2581w0"))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    codec.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_matrices(selection, layer):
    """The request of the layer whose name starts so, and its matrices. No other tensor is read."""
    model = selection.model
    tensors = CheckpointTensors(model.repository)
    read = Reader(tensors, ReferenceLoad(), selection.device.torch_device)
    (found,) = (each for each in model.layers if each.name.startswith(layer))
    names = found.weights.keys() & {"weight", "gate_up", "down"}
    return found.request, {name: found.weights[name].read(read) for name in names}


def gemm_backends(llm, weights):
    choices = llm.selection.to_dict()["choices"]
    return {c["backend"] for c in choices if (c["op"], c["format"]) == ("gemm", weights)}


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device)).logits[0].float()


def random_tokens(count, seed=0, vocabulary=200):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (count,), generator=generator).tolist()


def expert_margins(model, tokens):
    """For each token, the least by which an expert's logit beat one that was passed over."""
    margins = [torch.full((len(tokens),), torch.inf)]

    def record(router, inputs):
        (weight,) = router.parameters()
        best = (inputs[0].flatten(0, -2) @ weight.T).topk(model.config.num_experts_per_tok + 1)
        margins.append(best.values[:, -2] - best.values[:, -1])

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("mlp.gate", "moe.router")):
                hooks.enter_context(module.register_forward_pre_hook(record))
        oracle_logits(model, tokens)
    return torch.stack(margins).amin(0)


def tokens_without_ties(model, count):
    """A tie between experts can fall either way in 16 bits, and all later rows inherit it."""
    tokens, seeds = random_tokens(count), itertools.count(1)
    while ties := (expert_margins(model, tokens) < 0.05).nonzero().flatten().tolist():
        tokens[ties[0]] = random_tokens(1, next(seeds))[0]
    return tokens


def stepwise_logits(llm, prompts, prefilled):
    """Each prompt's logits from position `prefilled` - 1 on, by teacher-forced decode steps."""
    engine = llm._loop.engine
    # The loop's own scheduler stays empty, so that its thread does nothing meanwhile.
    scheduler = Scheduler(engine.scheduler.cache, llm.selection.model.max_step_tokens)
    texts = {Sequence(prompt[:prefilled], limit=len(prompt) + 1): prompt for prompt in prompts}
    rows = {sequence: [] for sequence in texts}
    for sequence in texts:
        scheduler.add(sequence)
    with engine.running() as runner:
        while step := scheduler.next_step():
            for sequence, logits in zip(step.sampled, runner.forward(step).logits, strict=True):
                rows[sequence].append(logits.float().cpu())
                if len(sequence.tokens) < len(texts[sequence]):
                    sequence.tokens.append(texts[sequence][len(sequence.tokens)])
                else:
                    scheduler.remove(sequence)
    if llm.selection.ranks:
        # The loops know nothing of these steps, so one rank could close while another is in one.
        torch.distributed.barrier()
    return [torch.stack(logits) for logits in rows.values()]
