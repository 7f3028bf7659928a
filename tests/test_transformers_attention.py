"""Masked decode steps on an attention backend, and whole steps in CUDA graphs."""

import copy

import pytest
import torch
import transformers

from core import ArchfitError
from core.integrations import transformers as hf
from core.integrations.transformers import attention, operation
from support import relative_error
from support.fake_plugins import HEADER
from support.integration import applied, generated, padded_batch
from support.interpreter import quick_interpreter  # noqa: F401
from support.models import oracle_logits, random_tokens
from support.rig import ON_GPU

pytest.importorskip("triton")

INTERPRETED = f"""{HEADER}
from archfit_paged_attention.attention import PagedAttention
from support import described_gpu

@core.hookimpl
def attention_backends():
    return [backend(build=lambda r, w, d: PagedAttention(r, w, described_gpu((8, 0), 1, 2**17, 1)))]
"""
PLACEMENT = ("cuda", torch.float16) if ON_GPU else ()
TOLERANCE = 8e-3 if ON_GPU else 1e-5
LAYER = "model.layers.1.self_attn"


@pytest.fixture
def launches(plug, monkeypatch):
    """The operations that are called. Without a GPU, attention runs in Triton's interpreter."""
    if not ON_GPU:
        plug("interpreted", INTERPRETED)
    monkeypatch.setattr(attention, "LEAST_PLACES", {"compiled": 0, "eager": 0})
    called, launch = [], operation.Operation._launch
    monkeypatch.setattr(
        operation.Operation, "_launch", lambda self, *x: called.append(self) or launch(self, *x)
    )
    return called


@torch.no_grad()
def forced_steps(model, inputs, cache, forward=None, steps=3):
    """The logits of the inputs' last tokens, each in a step of its own."""
    ids, mask = (inputs[key].to(model.device) for key in ("input_ids", "attention_mask"))
    first, logits, forward = ids.shape[1] - steps, [], model if forward is None else forward
    model(ids[:, :first], attention_mask=mask[:, :first], past_key_values=cache)
    for at in range(first, first + steps):
        seen = mask if isinstance(cache, transformers.StaticCache) else mask[:, : at + 1]
        step = {"attention_mask": seen, "past_key_values": cache}
        logits.append(forward(ids[:, at : at + 1].clone(), **step).logits.clone())
    return torch.cat(logits, dim=1)


def expected_of(oracle, inputs, steps=3):
    return oracle(**inputs).logits[:, -steps:]


@pytest.mark.parametrize(
    ("family", "is_static"),
    [("qwen3_5_text", False), ("qwen3_5_text", True), ("gemma3_text", False)],
)
def test_padding_holes_and_windows_are_left_out(tiny, launches, family, is_static):
    _, oracle = tiny(family)
    model, inputs = applied(oracle, *PLACEMENT), padded_batch(pads=(0, 7))
    inputs["attention_mask"][0, 2:4] = 0
    kind = transformers.StaticCache if is_static else transformers.DynamicCache
    cache = kind(config=model.config, **{"max_cache_len": 12} if is_static else {})
    found = forced_steps(model, inputs, cache)
    assert relative_error(found, expected_of(oracle, inputs)) < TOLERANCE
    assert launches.count(model.get_submodule(LAYER).operation) == 3


def test_sdpa_keeps_prompts_unmasked_steps_and_short_caches(tiny, launches):
    model = applied(tiny("qwen3")[1], *PLACEMENT)
    generated(model, padded_batch(pads=[0]), tokens=2)
    attention.LEAST_PLACES["eager"] = 3 * 14
    generated(model, padded_batch(), tokens=3)
    assert launches.count(model.get_submodule(LAYER).operation) == 1


def test_what_a_family_adds_to_attention_is_not_lost(tiny, launches):
    module = applied(tiny("qwen3")[1], *PLACEMENT).get_submodule(LAYER)
    like = module.q_norm.weight
    q, k, v = (torch.randn(1, *shape, 64).to(like) for shape in [(4, 1), (2, 5), (2, 5)])
    allowed, bias = (torch.arange(5) > 0).to(like.device)[None, None, None], torch.randn(1, 4, 1, 5)
    ours, sdpa = (transformers.AttentionInterface()[name] for name in ("archfit", "sdpa"))
    for mask, keywords in [
        (allowed, {"scaling": 1.0}),
        (allowed, {"scaling": module.scaling, "position_bias": bias.to(like)}),
        (bias.to(like), {"scaling": module.scaling}),
        (bias.to(like.device) > -0.5, {"scaling": module.scaling}),
    ]:
        found, expected = (each(module, q, k, v, mask, **keywords)[0] for each in (ours, sdpa))
        assert torch.equal(found, expected)
    assert not launches


def test_another_implementation_is_respected(tiny, launches):
    model = copy.deepcopy(tiny("qwen3")[1])
    model.set_attn_implementation("eager")
    assert "set to eager" in hf.apply(model.to(*PLACEMENT or ["cpu"])).left[LAYER]
    model = applied(tiny("qwen3")[1], *PLACEMENT)
    model.set_attn_implementation("eager")
    assert (
        len(model(torch.tensor([[1, 2]]).to(model.device), output_attentions=True).attentions) == 2
    )


def test_sdpa_can_be_given_its_steps_back(tiny, launches):
    model = applied(tiny("qwen3")[1], *PLACEMENT)
    model.set_attn_implementation("sdpa")
    generated(model, padded_batch(), tokens=2)
    assert launches
    assert model.get_submodule(LAYER).operation not in launches


def test_families_that_ask_which_attention_is_in_use_are_left():
    import transformers.models.deepseek_v32.modeling_deepseek_v32 as sparse
    import transformers.models.llama.modeling_llama as plain

    assert attention._uses_registry_alone(plain.__name__)
    assert not attention._uses_registry_alone(sparse.__name__)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "mixtral"])
def test_inductor_replays_steps_as_cuda_graphs(tiny, launches, family):
    _, oracle = tiny(family)
    if family == "mixtral":  # every expert for every token, so that no tie can fall the other way
        oracle = transformers.AutoModelForCausalLM.from_pretrained(
            tiny(family)[0], num_experts_per_tok=4
        ).requires_grad_(False)
    model, inputs = applied(oracle, *PLACEMENT), padded_batch(length=24)
    cache = transformers.StaticCache(config=model.config, max_cache_len=24)
    step = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    found = forced_steps(model, inputs, cache, step, steps=8)
    assert relative_error(found, expected_of(oracle, inputs, steps=8)) < TOLERANCE
    # A warm-up and a capture. A replay calls no Python.
    assert launches.count(model.get_submodule(LAYER).operation) == 2


@pytest.mark.gpu
def test_generate_compiles_by_itself_and_a_prompt_compiles_too(tiny):
    _, oracle = tiny("qwen3_5_text")
    model, inputs = applied(oracle, *PLACEMENT), padded_batch()
    sequences, found = generated(model, inputs, cache_implementation="static")
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
    expected = oracle(sequences, attention_mask=mask).logits[:, -6:-1]
    assert hasattr(model, "_compiled_call")
    assert relative_error(found.transpose(0, 1), expected) < TOLERANCE

    whole, tokens = torch.compile(model, mode="reduce-overhead"), random_tokens(20)
    for _ in range(3):
        with torch.no_grad():
            logits = whole(torch.tensor([tokens], device="cuda"), use_cache=False).logits[0]
        assert relative_error(logits, oracle_logits(oracle, tokens)) < TOLERANCE


@pytest.mark.gpu
def test_a_prompt_is_refused_by_a_graph_that_would_outlive_its_batch(tiny):
    layer = applied(tiny("qwen3_5_text")[1], *PLACEMENT).model.layers[0].linear_attn
    layer(x := torch.ones(1, 5, 128).to(*PLACEMENT))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ArchfitError, match="captured"):
        layer(x)
