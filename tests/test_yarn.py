"""YaRN against transformers: whole models, frequencies, and the context that it gives."""

import json
import random

import pytest
import torch

import core
from core.checkpoint import Config
from core.models import Rope
from support import relative_error
from support.models import (
    FOUR_B,
    oracle_logits,
    random_tokens,
    stepwise_logits,
    write_checkpoint,
    write_config,
)

TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 64}
MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}


def attention_request(selection):
    (request,) = (request for request in selection.choices if request.op == "attention")
    return request


@pytest.mark.parametrize(
    ("family", "rope", "features"),
    [
        ("qwen3", {}, set()),
        ("llama", {"attention_factor": 1.5, "beta_fast": 8, "truncate": False}, set()),
        ("qwen3_5_text", MROPE, {"rotary_scale"}),
        ("qwen3_5_text", MROPE | {"mscale": 0.7, "mscale_all_dim": 0.7}, set()),
    ],
)
def test_a_model_matches_transformers(tmp_path, family, rope, features):
    oracle = write_checkpoint(family, tmp_path, rope_parameters=YARN | {"rope_theta": 500.0} | rope)
    tokens = random_tokens(150)
    expected = oracle_logits(oracle, tokens)
    with core.LLM(tmp_path, device="cpu") as llm:
        assert attention_request(llm.selection).features == features
        assert relative_error(llm.logits(tokens), expected) < 1e-5
        assert relative_error(stepwise_logits(llm, [tokens], 140)[0], expected[139:]) < 1e-5


def random_config(rng):
    """A config in either spelling, with each of YaRN's optional keys there or not."""
    trained = rng.choice([4, 100, 2048, 32768, 262144])
    optional = {
        "attention_factor": rng.uniform(0.5, 2),
        "mscale": rng.choice([0, 0.707, 1.0]),
        "mscale_all_dim": rng.choice([0, 0.707, 1.3]),
        "beta_fast": rng.choice([0, 4, 32.5]),
        "beta_slow": rng.choice([0, 0.5, 4]),
        "truncate": rng.choice([True, False, None]),
    }
    rope = {key: value for key, value in optional.items() if rng.random() < 0.5}
    rope |= {rng.choice(["type", "rope_type"]): "yarn", "factor": rng.choice([1, 2.5, 32.0])}
    rope |= rng.choice([{}, {TRAINED: trained}, {TRAINED: trained, "factor": None}])
    shared = {
        "rope_theta": rng.choice([50.0, 1e4, 1e7]),
        "partial_rotary_factor": rng.choice([0.25, 0.5, 1.0]),
    }
    sizes = {"head_dim": rng.choice([16, 64, 256]), "max_position_embeddings": trained * 3}
    return sizes | rng.choice([{"rope_scaling": rope} | shared, {"rope_parameters": rope | shared}])


def test_frequencies_and_the_attention_factor_are_those_of_transformers():
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rng = random.Random(0)
    for values in (random_config(rng) for _ in range(300)):
        rope = Rope.read(Config(values, "a config"), values["head_dim"], 0.25)
        theirs = AutoConfig.for_model("qwen3_5_text", **json.loads(json.dumps(values)))
        frequencies, factor = ROPE_INIT_FUNCTIONS["yarn"](theirs, "cpu")
        assert torch.allclose(rope.frequencies(), frequencies, rtol=1e-5, atol=0), values
        assert rope.attention_factor == pytest.approx(factor), values


def select(folder, rope, **changes):
    config = FOUR_B | {"max_position_embeddings": 100, "rope_scaling": YARN | rope} | changes
    return core.select_backends(write_config(folder, config), device="cpu", max_context="auto")


@pytest.mark.parametrize(
    ("rope", "changes", "limit"),
    [
        ({}, {}, 256),
        ({"factor": 1.25}, {}, 100),
        ({"factor": None}, {}, 100),
        ({TRAINED: None}, {}, 400),
        ({TRAINED: None}, {TRAINED: 50}, 200),
    ],
)
def test_the_limit_is_the_trained_context_times_the_factor(tmp_path, rope, changes, limit):
    small = {"num_hidden_layers": 4, "vocab_size": 64, "hidden_size": 64}
    assert select(tmp_path, rope, **small | changes).model.max_context == limit


@pytest.mark.parametrize(
    ("rope", "cause"),
    [
        ({"factor": 0.5}, "factor must be a number from 1 to"),
        ({"factor": None, TRAINED: None}, "factor is missing"),
        ({"factor": None, TRAINED: 200}, f"{TRAINED} 200 is above max_position_embeddings"),
        ({"beta_slow": 40}, "beta_fast must not be below beta_slow"),
        ({"attention_factor": 0}, "attention_factor must be a number from"),
        ({"truncate": "no"}, "truncate must be true or false"),
        ({"rope_theta": 1}, "YaRN needs a rope_theta above 1"),
        ({"attn_factor": 0.9}, "attn_factor 0.9 is not supported"),
        ({"rope_type": "linear", "beta_fast": 8}, "beta_fast 8 is not supported"),
    ],
)
def test_bad_settings_are_named(tmp_path, rope, cause):
    with pytest.raises(core.ArchfitError, match=cause):
        select(tmp_path, rope)
