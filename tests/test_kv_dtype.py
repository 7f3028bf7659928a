"""`kv_dtype="fp8"`: the checkpoint's scales, the plan, and the advice that points to it."""

import json
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import core
from core import ops
from core.errors import warn_once
from support import ROOT, relative_error
from support.fake_plugins import offering
from support.files import put_tensors, take_tensors
from support.models import edit_json, random_tokens
from support.ranks import part_of

LLAMA = ROOT / "benchmarks/configs/Llama-3.1-8B-AWQ"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = random_tokens(40)
FP8 = {"type": "float", "num_bits": 8}
MODELOPT = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}


def compressed_tensors(**changes):
    return {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8 | changes}


def store(folder, settings, scales):
    """Give the second layer's attention these tensors."""
    edit_json(folder / "config.json", quantization_config=settings)
    tensors = {f"model.layers.1.self_attn.{name}": torch.tensor(v) for name, v in scales.items()}
    put_tensors(folder, take_tensors(folder) | tensors)
    warn_once.cache_clear()


def scales_in_use(folder, monkeypatch):
    """Each layer's (k_scale, v_scale), as its backend gets them."""
    found = []
    monkeypatch.setattr(
        ops.AttentionWeights, "check", lambda w, *_: found.append((w.k_scale, w.v_scale))
    )
    core.LLM(folder, device="cpu", kv_dtype="fp8").close()
    return found


BOTH = {"k_scale": [0.5], "v_scale": [0.25]}
BY_PROJECTION = {"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}
BY_HEAD = {"k_scale": [[[0.5]], [[0.125]]], "v_scale": [[[0.125]], [[0.25]]]}


@pytest.mark.parametrize(
    ("settings", "scales", "expected", "warning"),
    [
        (None, {}, (1, 1), None),
        (None, {"kv_scale": 0.5}, (0.5, 0.5), None),
        (MODELOPT, BY_PROJECTION, (0.5, 0.25), "scales are missing, so 1 is used"),
        ({"quant_method": "modelopt", "kv_cache_scheme": FP8}, {}, (1, 1), "scales are missing"),
        (MODELOPT, BY_PROJECTION | {"k_proj.k_bias": [3.0]}, (1, 0.25), "assume a bias"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, BY_PROJECTION, (1, 1), "are for NVFP4"),
        (compressed_tensors(), BOTH, (0.5, 0.25), "scales are missing"),
        (compressed_tensors(strategy="attn_head"), BY_HEAD, (0.5, 0.25), "takes the largest"),
        (compressed_tensors(type="int"), BOTH, (1, 1), "are for int8"),
        (compressed_tensors(symmetric=False), BOTH, (1, 1), "are for asymmetric FP8"),
    ],
)
def test_which_scales_are_used(editable, monkeypatch, caplog, settings, scales, expected, warning):
    store(editable, settings, scales)
    assert scales_in_use(editable, monkeypatch) == [(1, 1), expected]
    assert warning in caplog.text if warning else not caplog.text
    assert "is not quantized" not in caplog.text


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf])
def test_a_bad_scale_is_named_and_matters_only_with_fp8(editable, caplog, scale):
    store(editable, MODELOPT, {"v_proj.v_scale": scale})
    with pytest.raises(core.ArchfitError, match=rf"1.self_attn.v_proj.v_scale is {scale:g}, and"):
        core.LLM(editable, device="cpu", kv_dtype="fp8")
    with core.LLM(editable, device="cpu") as llm:
        assert llm.logits(TOKENS).isfinite().all()
    assert 'though the checkpoint suggests FP8; kv_dtype="fp8" holds it in FP8' in caplog.text


def test_scales_for_each_head_need_a_config_that_says_so(editable):
    store(editable, compressed_tensors(), BY_HEAD)
    with pytest.raises(core.ArchfitError, match=r"k_scale has shape \[2, 1, 1\]"):
        core.LLM(editable, device="cpu", kv_dtype="fp8")


def logits(folder, **keywords):
    with core.LLM(folder, device="cpu", **keywords) as llm:
        return llm.logits(TOKENS)


def logits_on_a_rank(rank, folder):
    with part_of(folder, kv_dtype="fp8") as llm:
        return {"logits": llm.logits(TOKENS)}


def test_the_scales_decide_the_rounding_alike_on_any_number_of_ranks(editable, two):
    exact, unscaled = logits(editable), logits(editable, kv_dtype="fp8")
    assert 1e-3 < relative_error(unscaled, exact) < 0.1
    clipping = {name: [[[0.001]], [[0.002]]] for name in ("k_scale", "v_scale")}
    store(editable, compressed_tensors(strategy="attn_head"), clipping)
    clipped = logits(editable, kv_dtype="fp8")
    assert relative_error(clipped, exact) > 2 * relative_error(unscaled, exact)
    for result in two.run(logits_on_a_rank, editable):
        assert relative_error(result["logits"], clipped) < 5e-3  # A value may round the other way.


@pytest.mark.hub
def test_smollm2s_perplexity_rises_by_under_two_percent(record_property):
    text, perplexities = topics["types"] + topics["execmodel"], []
    for kv_dtype in (None, "fp8"):
        with core.LLM(SMOL, device="cpu", max_context=8192, max_batch=1, kv_dtype=kv_dtype) as llm:
            tokens = llm.tokenize(text[:24000])[:4096]
            loss = F.cross_entropy(llm.logits(tokens)[:-1], torch.tensor(tokens[1:]))
        perplexities.append(loss.exp().item())
    record_property("perplexity in float32 and with an FP8 KV cache", perplexities)
    assert perplexities[1] < 1.02 * perplexities[0]


@pytest.fixture
def attention(plug):
    """Installs an attention backend that wins, with these features."""
    hook = "attention_backends"
    return lambda *features: plug("new", offering(f"backend(features={features})", hook=hook))


def plan(**keywords):
    return core.select_backends(LLAMA, device="h100", **keywords)


def test_the_plan_shows_it_and_halves_the_cache(attention, archfit):
    attention("kv_fp8")
    small, usual = plan(kv_dtype="fp8"), plan()
    assert 2 * small.memory.parts["KV cache"] == usual.memory.parts["KV cache"]
    assert "KV cache in fp8" in str(small)
    assert usual.to_dict()["model"]["kv_dtype"] == "float16"
    _, output, _ = archfit("plan", LLAMA, "--device", "h100", "--kv-dtype", "fp8", "--json")
    assert json.loads(output)["model"]["kv_dtype"] == "fp8"


def refusal(**keywords):
    with pytest.raises(core.ArchfitError, match="does not fit") as caught:
        plan(max_context=131072, **keywords)
    return str(caught.value)


def test_a_plan_that_is_short_of_context_suggests_it(attention):
    attention("kv_fp8")
    advice = 'kv_dtype="fp8" shrinks the KV cache to 8.00 GiB'
    assert refusal(memory_limit="20GiB").endswith(f"{advice}, which fits.")
    assert plan(max_context=131072, memory_limit="20GiB", kv_dtype="fp8").memory.fits
    assert refusal(memory_limit="12GiB").endswith(f"{advice}.")
    assert "kv_dtype" not in refusal(memory_limit="4GiB")
    assert "kv_dtype" not in refusal(memory_limit="12GiB", kv_dtype="fp8")

    short = {"max_context": "auto", "memory_limit": "8.5GiB"}
    assert 'stops at 16384 for lack of memory; kv_dtype="fp8"' in plan(**short).notes[0]
    assert plan(**short, kv_dtype="fp8").notes == ()
    assert plan(max_context="auto", memory_limit="13GiB").notes == ()


def test_it_is_not_suggested_where_the_winner_lacks_it(attention):
    attention()
    assert "kv_dtype" not in refusal(memory_limit="20GiB")
    assert plan(max_context="auto", memory_limit="9GiB").notes == ()


def test_typical_requests_take_it_and_hand_made_ones_do_not():
    typical = core.select_backends(device="cpu", kv_dtype="fp8")
    (request,) = (request for request in typical.choices if request.op == "attention")
    assert request.kv_fp8
    with pytest.raises(core.ArchfitError, match="set kv_fp8 in them instead"):
        core.select_backends(requests=[request], device="cpu", kv_dtype="fp8")


@pytest.mark.parametrize("value", ["auto", "int8", True, torch.float8_e5m2])
def test_another_type_is_refused(value):
    with pytest.raises(core.ArchfitError, match='kv_dtype must be "fp8", or left out'):
        plan(kv_dtype=value)
