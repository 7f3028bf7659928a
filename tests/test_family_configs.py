"""What a family's config may ask for. Whatever is not computed is refused by name."""

import ast
import json
import math
import shutil

import pytest
import torch

import core
from core.checkpoint.tensors import CheckpointTensors
from core.models.families import FAMILIES
from support import ROOT, relative_error
from support.models import (
    VARIANTS,
    edit_json,
    oracle_logits,
    random_tokens,
    write_checkpoint,
    write_config,
)
from support.writers import WRITERS, edit_tensors, quantize_checkpoint

TOKENS = random_tokens(40)


def changed(tiny, family, folder, **changes):
    """The family's config, with changes to its text model."""
    values = json.loads((tiny(family)[0] / "config.json").read_text())
    values.get("text_config", values).update(changes)
    return write_config(folder, values)


def require_the_same_logits(folder, oracle):
    with core.LLM(folder, device="cpu") as llm:
        assert relative_error(llm.logits(TOKENS), oracle_logits(oracle, TOKENS)) < 1e-5


REFUSED = [
    ("gemma3", "attn_logit_softcapping", 50.0),
    ("gemma3", "final_logit_softcapping", 30.0),
    ("gemma3", "use_bidirectional_attention", True),
    ("gemma3", "hidden_activation", "gelu"),
    ("gemma4", "use_bidirectional_attention", "all"),
    ("gemma4", "hidden_size_per_layer_input", 256),
    ("gemma4", "num_kv_shared_layers", 1),
    ("gemma4", "per_layer_config", {"1": {"intermediate_size": 64}}),
    ("gemma4", "per_layer_config", {"last": {"head_dim": 64}}),
    ("gemma4", "rope_parameters", {"rope_type": "default"}),
    ("gpt-oss", "swiglu_limit", 10.0),
    ("gpt-oss", "swiglu_alpha", 1.0),
    ("gpt-oss", "norm_topk_prob", False),
    ("nemotron", "n_group", 2),
    ("nemotron", "n_shared_experts", 2),
    ("nemotron", "mlp_hidden_act", "silu"),
    ("nemotron", "mlp_bias", True),
    ("nemotron", "use_conv_bias", False),
    ("nemotron", "time_step_limit", [0.001, math.inf]),
    ("qwen3-next", "attn_output_gate", False),
    ("phi-3", "attention_bias", True),
    ("mistral3", "model_type", "mistral4"),
]


@pytest.mark.parametrize(("family", "key", "value"), REFUSED, ids=str)
def test_what_is_not_computed_is_refused_by_name(tiny, tmp_path, family, key, value):
    with pytest.raises(core.ArchfitError, match=key):
        core.select_backends(changed(tiny, family, tmp_path, **{key: value}), device="cpu")


def test_only_its_own_family_takes_growing_queries(tiny, tmp_path):
    with pytest.raises(core.ArchfitError, match="llama_4_scaling_beta"):
        core.select_backends(
            changed(tiny, "devstral", tmp_path, model_type="mistral"), device="cpu"
        )


def test_longrope_runs_as_far_as_its_short_factors_hold(tiny):
    folder = tiny("phi-4-mini")[0]
    for keywords in ({"max_context": "auto"}, {"max_context": 128}):
        assert core.select_backends(folder, device="cpu", **keywords).model.max_context == 128
    with pytest.raises(core.ArchfitError, match=r"long_factor.*set max_context to 128 or less"):
        core.select_backends(folder, device="cpu", max_context=129)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt-oss"])
def test_a_family_that_overflows_float16_never_runs_in_it(tiny, tmp_path, family):
    folder = changed(tiny, family, tmp_path)
    edit_json(folder / "config.json", dtype="float16")  # as AWQ and GPTQ tools leave it
    assert core.select_backends(folder, device="h200").model.dtype == torch.bfloat16
    assert core.select_backends(folder, device="v100", dtype="float32").model.dtype == torch.float32
    for keywords in ({"device": "v100"}, {"device": "h200", "dtype": "float16"}):
        with pytest.raises(core.ArchfitError, match=r'overflow float16.*dtype="float32"'):
            core.select_backends(folder, **keywords)


def test_gemmas_embedding_scale_is_rounded_as_in_training(tiny):
    model = core.select_backends(tiny("gemma3")[0], device="h200").model
    assert model.embedding_scale == 11.3125  # sqrt(128) is 11.3137


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3-vl"])
def test_a_vision_tower_is_stored_and_never_read(tiny, family):
    folder, oracle = tiny(family)
    model = core.select_backends(folder, device="cpu").model
    text = [*oracle.model.language_model.parameters(), oracle.lm_head.weight]
    assert sum(p.nbytes for p in model.parameters) == sum(p.nbytes for p in set(text))
    assert len(CheckpointTensors(model.repository).entries) < len(list(oracle.parameters()))


def test_gemma4_as_it_is_released_names_the_global_layers_sizes(tiny, tmp_path):
    source, oracle = tiny("gemma4 with experts")
    folder = shutil.copytree(source, tmp_path / "model")
    sizes = {"global_head_dim": 64, "num_global_key_value_heads": 1, "per_layer_config": None}
    changed(tiny, "gemma4 with experts", folder, **sizes)
    require_the_same_logits(folder, oracle)


@pytest.mark.parametrize(
    ("family", "projection"),
    [
        ("nemotron", "backbone.layers.2.mixer.k_proj"),
        ("phi-3", "model.layers.1.self_attn.qkv_proj"),
    ],
)
def test_kv_scales_are_found_under_a_familys_own_names(tmp_path, family, projection):
    oracle = write_checkpoint(family, tmp_path)
    scale = {f"{projection}.k_scale": torch.tensor(-1.0)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scale))
    require_the_same_logits(tmp_path, oracle)
    with pytest.raises(core.ArchfitError, match="k_scale is -1"):
        core.LLM(tmp_path, device="cpu", kv_dtype="fp8")


@pytest.mark.parametrize("stores_a_head", [True, False])
def test_a_wrapper_that_says_tied_around_a_text_model_that_does_not(tmp_path, stores_a_head):
    """That is Mistral 3's default, which transformers saves whether the head is tied or not."""
    wrapper = VARIANTS["mistral3"]["wrapper"] | {"tie_word_embeddings": not stores_a_head}
    oracle = write_checkpoint("mistral3", tmp_path, wrapper=wrapper)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    require_the_same_logits(tmp_path, oracle)


def test_modelopts_doubled_prefix_in_nemotrons_exclusions(tmp_path):
    oracle = quantize_checkpoint("nemotron", tmp_path, "modelopt fp8", ["layers.2.mixer.q_proj"])
    settings = WRITERS["modelopt fp8"][1] | {"ignore": ["model.layers.backbone.layers.2.mixer.q_*"]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    require_the_same_logits(tmp_path, oracle)


def test_gpt_oss_experts_in_another_format_are_refused(tiny, tmp_path):
    folder = changed(tiny, "gpt-oss", tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(core.ArchfitError, match="read dense or in mxfp4 stacks, not as fp8"):
        core.select_backends(folder, device="cpu")


def test_no_code_outside_the_models_names_a_family():
    """A syntax of tool calls may bear such a name, but the chat template is what picks it."""
    names = {family.name for family in FAMILIES}
    exempt = (ROOT / "core/models", ROOT / "core/syntax")
    sources = [*ROOT.glob("core/**/*.py"), *ROOT.glob("plugins/*/archfit_*/**/*.py")]
    found = [
        (source.name, node.value)
        for source in sources
        if not any(map(source.is_relative_to, exempt))
        for node in ast.walk(ast.parse(source.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert sources
    assert found == []
