"""Sliding windows, and features as the selector and the kit treat them."""

import pytest
import torch

import core
from core import ops, testing
from core.cli.check import check
from core.device.detect import detect_cpu
from support import described_gpu, relative_error
from support.acceptance import require_twice_the_floor
from support.fake_plugins import offering
from support.models import (
    FOUR_B,
    oracle_logits,
    random_tokens,
    stepwise_logits,
    write_checkpoint,
    write_config,
)

WINDOW = {"sliding_window": 19}
ENABLED = WINDOW | {"use_sliding_window": True}
MODELS = {
    "mistral": ("mistral", WINDOW, [19, 19]),
    "mistral, one layer": (
        "mistral",
        WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
        [19, None],
    ),
    "qwen2, upper layers": ("qwen2", ENABLED | {"max_window_layers": 1}, [None, 19]),
    "qwen3, by type": (
        "qwen3",
        ENABLED | {"layer_types": ["sliding_attention", "full_attention"]},
        [19, None],
    ),
    "qwen3_moe": ("qwen3_moe", ENABLED, [19, 19]),
}
ATTENTION = """
import attrs
from core.ops.attention import ReferenceAttention

def attention(request, weights, device):
    return ReferenceAttention(request)

def ignores_the_window(request, weights, device):
    return ReferenceAttention(attrs.evolve(request, window=None))

def one_short(request, weights, device):
    return ReferenceAttention(attrs.evolve(request, window=request.window and request.window - 1))

def pages_of_16(request, weights, device):
    return ReferenceAttention(attrs.evolve(request, page_size=16))

def only_16(request, device):
    if request.page_size != 16:
        yield "takes pages of 16 tokens"
"""
SMALL = ops.AttentionRequest(
    dtype="float32", heads=2, kv_heads=1, head_dim=8, max_rows=70, max_context=90
)


@pytest.fixture
def attention_plugin(plug):
    def install(declared):
        backend = f"backend(capturable=False, {declared})"
        plug("mine", offering(backend, hook="attention_backends") + ATTENTION)

    return install


def windows(selection):
    requests = (layer.request for layer in selection.model.layers)
    return [request.window for request in requests if request.op == "attention"]


def attention_choice(selection):
    return next(choice for choice in selection.to_dict()["choices"] if choice["op"] == "attention")


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return folder, write_checkpoint("mistral", folder, **WINDOW, head_dim=64)


@pytest.mark.parametrize("name", MODELS)
def test_logits_past_the_window_match_transformers(tmp_path, name):
    from transformers import AutoModelForCausalLM

    family, changes, expected_windows = MODELS[name]
    write_checkpoint(family, tmp_path, **changes)
    tokens = random_tokens(90)
    # Loaded anew, since only then does transformers heed a Mistral's layer_types.
    expected = oracle_logits(AutoModelForCausalLM.from_pretrained(tmp_path), tokens)
    with core.LLM(tmp_path, device="cpu", max_step_tokens=32) as llm:
        assert windows(llm.selection) == expected_windows
        assert (llm.logits(tokens) - expected).abs().max() < 1e-4
        assert (stepwise_logits(llm, [tokens], 1)[0] - expected).abs().max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["paged_attention.flash", "paged_attention.hopper"])
def test_both_gpu_backends_stay_within_twice_the_noise_floor(mistral, backend, record_property):
    from transformers import AutoModelForCausalLM

    if backend.endswith("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    (folder, oracle), tokens = mistral, random_tokens(90)
    expected = oracle_logits(oracle, tokens)
    with core.LLM(folder, max_batch=4, max_step_tokens=32, force={"attention": backend}) as llm:
        rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=llm.selection.model.dtype)
        floor = relative_error(oracle_logits(rounded, tokens), expected)
        assert windows(llm.selection) == [19, 19]
        assert llm.selection.cuda_graphs
        require_twice_the_floor(llm, tokens, expected, floor, record_property)


def test_mistrals_window_is_4096_when_absent_and_none_when_null(tmp_path):
    config = FOUR_B | {"model_type": "mistral", "num_hidden_layers": 1}
    for changes, window in (({}, 4096), ({"sliding_window": None}, None)):
        folder = write_config(tmp_path, config | changes)
        selection = core.select_backends(folder, device=described_gpu(), max_context=5000)
        assert windows(selection) == [window]


def test_a_backend_without_the_feature_is_rejected_by_that_reason(attention_plugin, mistral):
    attention_plugin("build=ignores_the_window")
    choice = attention_choice(core.select_backends(mistral[0], device="cpu"))
    assert choice["backend"] == "reference.torch"
    reasons = {each["backend"]: each["reasons"] for each in choice["rejected"]}
    assert reasons["mine.fast"] == ["lacks the feature window"]
    with pytest.raises(core.ArchfitError, match=r"mine\.fast: lacks the feature window"):
        core.select_backends(mistral[0], device="cpu", force="mine")


def test_a_window_that_holds_the_context_needs_no_feature(attention_plugin, mistral):
    attention_plugin("build=ignores_the_window")
    selection = core.select_backends(mistral[0], device="cpu", max_context=19)
    assert attention_choice(selection)["backend"] == "mine.fast"
    assert attention_choice(core.select_backends(device="cpu", force="mine"))["why"] == "forced"


def run_the_kit():
    for case in testing.cases("mine.fast", [SMALL]):
        case.run()


@pytest.mark.parametrize("build", ["ignores_the_window", "one_short"])
def test_the_kit_tries_a_declared_feature(attention_plugin, build):
    attention_plugin(f"build={build}, features=['window']")
    with pytest.raises(AssertionError, match=r"is not finite|is off by"):
        run_the_kit()


def test_the_kit_refuses_a_feature_that_it_cannot_try(attention_plugin):
    attention_plugin("build=attention, features=['windows']")
    assert attention_choice(core.select_backends(device="cpu"))["backend"] == "mine.fast"
    with pytest.raises(core.ArchfitError, match=r"'windows', which the kit cannot try.*: window"):
        run_the_kit()


def test_the_kit_fails_a_backend_that_assumes_pages_of_16(attention_plugin, monkeypatch):
    """It runs on the CPU, since its index out of range would leave a GPU unusable."""
    monkeypatch.setattr("core.testing.rig._here", detect_cpu)
    attention_plugin("build=pages_of_16")
    found = testing.cases("mine.fast", [SMALL])
    found[0].run()
    assert len(found) == 3
    for case in found[1:]:
        with pytest.raises((AssertionError, IndexError)):
            case.run()


def test_a_backend_may_declare_that_it_takes_pages_of_16(attention_plugin):
    attention_plugin("build=pages_of_16, limits=only_16")
    (case,) = testing.cases("mine.fast", [SMALL])
    case.run()


@pytest.mark.parametrize(("features", "expected"), [([], {None}), (["window"], {None, 19})])
def test_archfit_check_tries_a_declared_feature(
    attention_plugin, cache, trials, features, expected
):
    attention_plugin(f"build=attention, features={features}")
    check(device="cpu", force={"attention": "mine"})
    tried = {(job.backend, job.request.window) for job in trials if job.request.op == "attention"}
    assert tried == {("mine.fast", window) for window in expected}


def test_verification_reaches_past_a_long_window():
    from core.testing.exercises import Reach, exercise_for

    request = ops.AttentionRequest(
        dtype="float16", heads=1, kv_heads=1, head_dim=8, window=40_000, max_context=10**5
    )
    assert exercise_for(request, None, Reach(rows=8, sequences=1)).context > request.window
