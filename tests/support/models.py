"""Tiny random checkpoints written by transformers, which is also their oracle."""

import contextlib
import copy
import itertools
import json
from unittest import mock

import safetensors.torch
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

_WINDOW = {"sliding_window": 19}
_GEMMA = _WINDOW | {"head_dim": 32, "num_hidden_layers": 3}
_GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA4 = _GEMMA | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
_DEVSTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.3,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 4 for pair in range(12)],
    "long_factor": [9.0] * 12,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_VIT = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
# The families that differ more from Llama, and their variants. A `wrapper` adds a vision tower.
VARIANTS = {
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "wrapper": {"model_type": "gemma3", "vision_config": _VIT, "mm_tokens_per_image": 4},
    },
    "gemma4": _GEMMA4 | {"global_head_dim": 64, "tie_word_embeddings": False},
    "gemma4 with experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64}
    | {"final_logit_softcapping": 3.0, "wrapper": {"model_type": "gemma4"}},
    "gemma4 unified": _GEMMA | {"model_type": "gemma4_unified_text", "global_head_dim": 64},
    "gpt-oss": _WINDOW
    | {"model_type": "gpt_oss", "head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2},
    "nemotron": _NEMOTRON | {"hybrid_override_pattern": "ME*M-"},
    "nemotron with latent experts": _NEMOTRON
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 96, "norm_topk_prob": False},
    "qwen3-next": _HYBRID
    | _EXPERTS
    | {"model_type": "qwen3_next", "moe_intermediate_size": 64, "linear_value_head_dim": 32}
    | {"shared_expert_intermediate_size": 64},
    "phi-3": _WINDOW | {"model_type": "phi3", "pad_token_id": None},
    "phi-4-mini": {"model_type": "phi3", "pad_token_id": None, "tie_word_embeddings": True}
    | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 128},
    "mistral3": {"model_type": "mistral", "sliding_window": None}
    | {"wrapper": {"model_type": "mistral3", "vision_config": _VIT, "tie_word_embeddings": False}},
    "devstral": {"model_type": "ministral3", "head_dim": 32, "rope_parameters": _DEVSTRAL_ROPE}
    | {"wrapper": {"model_type": "mistral3", "vision_config": _VIT, "tie_word_embeddings": False}},
    "mixtral-8x": _WINDOW
    | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3-vl": {
        "model_type": "qwen3_vl_text",
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]},
        "wrapper": {
            "model_type": "qwen3_vl",
            "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
        },
    },
}

# Further families, for the transformers integration.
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
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    settings = (CONFIGS | VARIANTS | OTHER_CONFIGS | WIDE_CONFIGS)[family]
    settings = copy.deepcopy({"model_type": family} | _BASE | settings | changes)
    auto_model = AutoModelForCausalLM
    if wrapper := settings.pop("wrapper", None):
        settings, auto_model = wrapper | {"text_config": settings}, AutoModelForImageTextToText
    model = auto_model.from_config(AutoConfig.for_model(**settings), dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(1)
    saved = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    for name, parameter in [*model.requires_grad_(False).named_parameters(), *buffers]:
        # Nothing stays at a neutral 0 or 1, where leaving it out would not show.
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("gate_up_proj_bias"):  # large enough for gpt-oss's clamp to matter
            parameter.copy_(noise * 4)
        elif parameter.dim() > 1:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            parameter.copy_(noise - 2)
        else:
            parameter.add_(noise * 0.3)
    model.save_pretrained(folder)
    return model


def add_draft_head(folder, stacked=False, prefix=""):
    """Graft a random draft head onto an unquantized Qwen3.5 checkpoint, and return its tensors.

    Experts are stored one by one, or `stacked`. The result's keys lack the `prefix`.
    """
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text["mtp_num_hidden_layers"] = 1
    hidden, dim = text["hidden_size"], text["head_dim"]
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]

    def mlp(name, inner):
        sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        return {f"{name}.{part}_proj.weight": size for part, size in sizes.items()}

    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (2 * heads * dim, hidden),
        "self_attn.k_proj.weight": (kv_heads * dim, hidden),
        "self_attn.v_proj.weight": (kv_heads * dim, hidden),
        "self_attn.o_proj.weight": (hidden, heads * dim),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
    }
    if experts := text.get("num_experts"):
        inner = text["moe_intermediate_size"]
        layer |= {
            "mlp.gate.weight": (experts, hidden),
            "mlp.shared_expert_gate.weight": (1, hidden),
        }
        layer |= mlp("mlp.shared_expert", text["shared_expert_intermediate_size"])
        if stacked:
            layer["mlp.experts.gate_up_proj"] = (experts, 2 * inner, hidden)
            layer["mlp.experts.down_proj"] = (experts, hidden, inner)
        for expert in range(0 if stacked else experts):
            layer |= mlp(f"mlp.experts.{expert}", inner)
    else:
        layer |= mlp("mlp", text["intermediate_size"])
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    shapes = {"mtp.fc.weight": (hidden, 2 * hidden)} | {f"mtp.{n}.weight": (hidden,) for n in norms}
    shapes |= {f"mtp.layers.0.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(2)
    head = {
        name: torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 0.3)
        for name, shape in shapes.items()
    }
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes()) | {prefix + n: t for n, t in head.items()}
    file.unlink()  # A model that was loaded from it may still map it.
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})
    write_config(folder, config)
    return head


def head_copy(is_made):
    """A context in which a draft head gets its 4-bit copy of the head, or not, on any device."""
    reason = None if is_made else "a test forbids the copy"
    return mock.patch("core.selection.rounds.against_copy", return_value=reason)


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
    margins, config = [torch.full((len(tokens),), torch.inf)], model.config.get_text_config()
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def record(router, inputs):
        x = inputs[0].flatten(0, -2)
        weight, *bias = router.parameters()
        scores = torch.nn.functional.linear(x, weight, *bias)
        if hasattr(router, "e_score_correction_bias"):  # A sigmoid's slope is at most 1 / 4.
            scores = 4 * (scores.sigmoid() + router.e_score_correction_bias)
        best = scores.topk(top_k + 1)
        margins.append(best.values[:, -2] - best.values[:, -1])

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("mlp.gate", "mixer.gate", "moe.router", "mlp.router", "router.proj")):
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
