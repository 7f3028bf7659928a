"""Every mistake gets an ArchfitError that names its cause."""

import json

import attrs
import numpy as np
import pytest
import torch

import core
from core import ops
from support.models import edit_json
from support.trials import GEMM

HEADS = {"dtype": "float32", "heads": 2, "kv_heads": 2}


@pytest.fixture(scope="module")
def llm(hybrid):
    with core.LLM(hybrid, device="cpu", max_context=32) as llm:
        yield llm


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "is empty"),
        ("", "is empty"),
        ([1] * 33, "33 tokens, which is past the context of 32"),
        ([1, 200], "token id 200, which is out of range"),
        ([-1, 5], "token id -1, which is out of range"),
        ([1.5], "no integer"),
        ("text", "no tokenizer.json"),
        (None, "not NoneType"),
        ([{"role": "user", "content": "hi"}], "no chat template"),
        ({"input_ids": [1], "pixel_values": 0}, "only text is read"),
        ({"input_ids": [1], "attention_mask": [1, 1]}, "does not have the shape"),
        pytest.param("a" * 10**7, "10,000,000 characters, and the limit is 1,000,000", id="10 MB"),
        pytest.param([{"role": "user", "content": "a" * 10**7}], "the limit is", id="10 MB chat"),
    ],
)
def test_a_bad_prompt_leaves_the_engine_usable(llm, prompt, message):
    expected = llm.generate([[1, 2]], 3)
    for call in (lambda p: llm.generate([[1, 2], p]), llm.stream, llm.logits):
        with pytest.raises(core.ArchfitError, match=message):
            call(prompt)
    assert llm.generate([[1, 2]], 3) == expected


def test_a_prompt_that_fills_the_context_has_logits_but_no_completion(llm):
    assert llm.logits([1] * 32).shape == (32, 200)
    with pytest.raises(core.ArchfitError, match=r"prompt 0 .* leaves no room"):
        llm.generate([[1] * 32])


@pytest.mark.parametrize(
    "keywords",
    [{"max_new_tokens": 0}, {"temperature": -1}, {"top_p": 0}, {"top_k": -2}, {"seed": "x"}],
    ids=str,
)
def test_a_bad_sampling_keyword_is_named(llm, keywords):
    with pytest.raises(core.ArchfitError, match=next(iter(keywords))):
        llm.generate([[1]], **keywords)


def test_prompts_come_in_many_containers(llm):
    expected = llm.generate([[1, 2]], 3)
    for prompts in ([1, 2], [(1, 2)], torch.tensor([[1, 2]]), [np.array([1, 2])], iter([[1, 2]])):
        assert llm.generate(prompts, 3) == expected
    assert llm.generate([[1, 2]], np.int64(3), temperature=np.float32(0)) == expected
    assert llm.generate([]) == []


def test_a_tokenizers_output_is_a_prompt_without_its_padding(llm):
    expected = llm.generate([[1, 2], [3]], 3)
    batch = {"input_ids": torch.tensor([[1, 2], [0, 3]]), "attention_mask": [[1, 1], [0, 1]]}
    assert llm.generate(batch, 3) == expected
    assert llm.generate([{"input_ids": [1, 2]}, {"input_ids": [[3]]}], 3) == expected


@pytest.mark.parametrize(
    "prompt",
    [[[1, 2]], torch.tensor([[1, 2]]), list(torch.tensor([1, 2])), [{"input_ids": [1, 2]}]],
    ids=str,
)
def test_a_list_of_one_prompt_is_that_prompt(llm, prompt):
    assert torch.equal(llm.logits(prompt), llm.logits([1, 2]))
    assert list(llm.stream(prompt, 3)) == list(llm.stream([1, 2], 3))


def test_only_generate_takes_several_prompts(llm):
    for call in (llm.stream, llm.logits):
        with pytest.raises(core.ArchfitError, match="one prompt, not 2"):
            call([[1], [2]])


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda: attrs.evolve(GEMM, norm=True), r"norm must be None or a core\.ops\.Norm"),
        (lambda: attrs.evolve(GEMM, bias=torch.ones(2)), "bias must be True or False"),
        (lambda: attrs.evolve(GEMM, alpha="2"), "alpha must be a finite number"),
        (lambda: ops.Norm(eps=None), "eps must be a finite number"),
        (lambda: ops.AttentionRequest(**HEADS, head_dim=8, qk_norm=1e-6), "qk_norm must be None"),
        (lambda: ops.AttentionRequest(**HEADS, head_dim="8"), "head_dim must be a whole number"),
        (lambda: ops.AttentionRequest(**HEADS, head_dim=8, rotary_dim=0.5), "rotary_dim must be"),
    ],
)
def test_a_requests_field_of_the_wrong_kind(request_, message):
    with pytest.raises(core.ArchfitError, match=message):
        request_()


def test_a_missing_folder(tmp_path):
    for model in (tmp_path / "gone", str(tmp_path / "gone"), "./gone"):
        with pytest.raises(core.ArchfitError, match=r"gone' does not exist"):
            core.LLM(model)
    with pytest.raises(core.ArchfitError, match=r"has no config\.json"):
        core.LLM(tmp_path)


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(core.ArchfitError, match="'models/gone' does not exist, and the hub"):
        core.LLM("models/gone")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "family 'mamba' is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope type 'dynamic'"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 64}, "max_context to 64"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "disagree"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[192, 128\]"),
        ({"attention_bias": True}, "lacks the tensor layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no place, such as layers.1"),
    ],
)
def test_a_bad_config(editable, changes, message):
    edit_json(editable / "config.json", **changes)
    with pytest.raises(core.ArchfitError, match=message):
        core.LLM(editable, device="cpu")


def test_old_spellings_and_a_bom_give_the_same_logits(editable):
    expected = core.LLM(editable, device="cpu").logits([1, 2, 3])
    config = json.loads((editable / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (editable / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert torch.equal(core.LLM(editable, device="cpu").logits([1, 2, 3]), expected)
