"""Whatever is done to a config, the outcome is the right logits or an ArchfitError."""

import contextlib
import copy
import gc
import json
import random
import shutil

import pytest
import torch

import core
from support import relative_error
from support.models import CONFIGS, oracle_logits, random_tokens, write_config
from support.writers import WRITERS, quantize_checkpoint

MUTATIONS = 20
TOKENS = random_tokens(12)
ODD = [None, True, False, "", "4", [], [1], {}, {"a": 1}, 0, -1, 0.5, 1e-300, 1e308, 10**7, 10**400]
MEANINGFUL_NULLS = {"sliding_window", "num_key_value_heads", "partial_rotary_factor"}
ADDED = {
    "": {
        "architectures": [["LlamaModel"]],
        "attention_bias": [True, False],
        "attention_multiplier": [0.5],
        "decoder_sparse_step": [2],
        "full_attention_interval": [1, 2],
        "head_dim": [32, 64],
        "hidden_act": ["gelu", "swish"],
        "is_causal": [True, False],
        "layer_types": [["full_attention", "sliding_attention"], ["full_attention"] * 2],
        "max_window_layers": [0, 1],
        "mlp_bias": [True],
        "norm_topk_prob": [True, False],
        "num_experts": [5, 6],
        "num_local_experts": [5, 6],
        "original_max_position_embeddings": [16],
        "partial_rotary_factor": [0.5, 1.0],
        "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
        "rope_scaling": [{"type": "linear", "factor": 3.0}, {"rope_type": "default"}],
        "rope_theta": [100.0, 10000.0],
        "sliding_window": [4, 256],
        "use_sliding_window": [True, False],
    },
    "rope_parameters": {
        "attention_factor": [2.0],
        "factor": [2.0],
        "full_attention": [{"rope_type": "default", "rope_theta": 100.0}],
        "partial_rotary_factor": [0.5],
        "rope_type": ["default", "linear", "dynamic", "yarn"],
        "type": ["default", "linear"],
    },
    "quantization_config": {
        "bits": [4, 8],
        "group_size": [-1, 16, 64],
        "ignore": [["lm_head"], ["*"], ["re:.*"], ["re:["]],
        "kv_cache_quant_algo": ["FP8"],
        "quant_algo": ["FP8", "NVFP4", "MIXED_PRECISION"],
        "quant_method": ["awq", "compressed-tensors", "modelopt"],
        "w_bit": [3, 4],
    },
    "weights": {
        "actorder": ["group", "weight"],
        "strategy": ["tensor", "channel", "group"],
        "symmetric": [True, False],
    },
}


@pytest.fixture(autouse=True)
def _quick_collections():
    """Closing an engine collects garbage, which would walk every family that has been imported."""
    gc.collect()
    gc.freeze()


def sections(values, name=""):
    yield name, values
    for key, value in values.items():
        if isinstance(value, dict):
            yield from sections(value, key)


def neighbours(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [value - 1, value + 1, value * 2, value // 2, float(min(value, 2**53))]
        case float():
            return [value / 2, value * 100, round(min(value, 1e9))]
        case str():
            return [value.upper(), value[:-1]]
        case list():
            return [value[::-1], value[1:], value * 2]
    return ODD


def mutate(config, name, rng):
    """Changes one key of `config` or of a section in it, and says which."""
    inner = list(sections(config, name))
    name, section = rng.choice(inner) if rng.random() < 0.5 else inner[0]
    kind = rng.choice(["delete", "odd", "near", "near", "add", "add"])
    if kind == "add" or not section:
        key, values = rng.choice(list(ADDED.get(name, ADDED[""]).items()))
    else:
        key = rng.choice(list(section))
        values = ODD if kind == "odd" else neighbours(section[key])
    section[key] = copy.deepcopy(rng.choice(values))
    if kind == "delete":
        del section[key]
    return name, key, section.get(key, "deleted")


def our_logits(folder):
    with contextlib.suppress(core.ArchfitError), core.LLM(folder, device="cpu") as llm:
        return llm.logits(TOKENS)


def their_logits(folder):
    """None if transformers refuses the folder, or does not find its tensors as they are stored."""
    from transformers import AutoModelForCausalLM

    with contextlib.suppress(Exception):
        model, faults = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        return None if any(faults.values()) else oracle_logits(model, TOKENS)


def tidied(values, before):
    """transformers takes neither a new null for a default, nor 4.0 for 4 or 4 for 4.0."""
    tidy = {}
    for key, value in values.items():
        old = before.get(key)
        if isinstance(value, dict) and isinstance(old, dict):
            tidy[key] = tidied(value, old)
        elif {type(value), type(old)} == {int, float} and abs(value) < 1e9 and value % 1 == 0:
            tidy[key] = type(old)(value)
        elif value is not None or old is None or key in MEANINGFUL_NULLS:
            tidy[key] = value
    return tidy


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", CONFIGS)
def test_a_mutated_config_means_what_it_does_to_transformers(tiny, tmp_path, family):
    """Mutations that both accept add up. One that only we accept must change nothing."""
    source, oracle = tiny(family)
    folder = shutil.copytree(source, tmp_path / "model")
    agreed, expected = read_config(folder), oracle_logits(oracle, TOKENS)
    rng, refused = random.Random(family), 0
    for _ in range(MUTATIONS):
        config = copy.deepcopy(agreed)
        change = mutate(config, "", rng)
        if (found := our_logits(write_config(folder, config))) is None:
            refused += 1
            continue
        config = tidied(config, agreed)
        if (theirs := their_logits(write_config(folder, config))) is not None:
            agreed, expected = config, theirs
        assert relative_error(found, expected) < 1e-4, (change, config)
    assert 0 < refused < MUTATIONS


@pytest.mark.parametrize("writer", WRITERS)
def test_mutated_quantization_settings_cannot_change_what_the_tensors_mean(tmp_path, writer):
    oracle = quantize_checkpoint("qwen3", tmp_path, writer, ["layers.0.self_attn.k_proj"])
    original, expected = read_config(tmp_path), oracle_logits(oracle, TOKENS)
    rng, refused = random.Random(writer), 0
    for _ in range(MUTATIONS):
        config = copy.deepcopy(original)
        change = mutate(config["quantization_config"], "quantization_config", rng)
        if (found := our_logits(write_config(tmp_path, config))) is None:
            refused += 1
        else:
            assert relative_error(found, expected) < 1e-4, change
    assert 0 < refused < MUTATIONS
