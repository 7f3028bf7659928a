"""Options: from the caller or the command line to `build`, the plan and the verdicts."""

import json

import pytest
import torch
import typer
from typer.testing import CliRunner

import core
from core import ArchfitError, ops
from core.cli.app import app as archfit_app
from core.cli.options import with_selection_options
from support import ROOT
from support.fake_plugins import offering
from support.trials import GEMM, choice_for, reason

SCALED = """
def scaled(request, weights, device, scale, exact=None):
    assert type(scale) is int and exact in (None, True, False)
    return lambda x, residual=None: scale * (x @ weights.weight.values.T)

def by_device(device):
    return [1, 2, 3] if device.is_gpu else [1, 2]
"""


@pytest.fixture(autouse=True)
def plugin(plug):
    wide = "{'scale': core.Option(by_device), 'exact': core.Option([True, False])}"
    backends = (
        "backend('narrow', build=scaled, priority=1001, options={'scale': core.Option([1])})",
        f"backend('wide', build=scaled, options={wide})",
        "backend('plain', priority=999)",
    )
    plug("knobs", offering(*backends) + SCALED)


@pytest.mark.parametrize(("values", "result"), [({}, 32), ({"scale": 2}, 64), ({"scale": "2"}, 64)])
def test_build_gets_the_declared_value(values, result):
    selection = core.select_backends(requests=[GEMM], device="cpu", options={"knobs": values})
    op = selection.build(GEMM, ops.GemmWeights(ops.DenseWeight(torch.ones(16, 32))))
    assert op(torch.ones(1, 32))[0, 0] == result


def test_an_option_that_no_winner_takes_is_noted():
    keywords = {"requests": [GEMM], "device": "cpu", "options": {"knobs": {"exact": False}}}
    assert not core.select_backends(**keywords, force="knobs.wide").notes
    (note,) = core.select_backends(**keywords).notes
    assert note == "the option knobs.exact has no effect: no chosen backend takes it"


def test_a_value_is_a_reason_against_a_backend_that_lacks_it():
    assert choice_for()["options"] == {"scale": 1}
    choice = choice_for(device="h200", options={"knobs": {"scale": 3}})
    assert (choice["backend"], choice["options"]) == ("knobs.wide", {"scale": 3, "exact": True})
    assert reason(choice, "knobs.narrow") == "on sm_90 the option scale takes 1, not 3"
    assert choice_for(options={"knobs": {"scale": 2}}, force="knobs.plain")["options"] == {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nobs": {"scale": 1}}, r"(?s)cannot set options of 'nobs'.*knobs\.wide"),
        ({"knobs": {"size": 1}}, "knobs has no option 'size'; it has scale, exact"),
        ({"reference": {"size": 1}}, "it has none"),
        ({"knobs": {"scale": 3}}, r"on cpu the option knobs\.scale takes 1 or 2, not 3"),
        ({"knobs": {"scale": True}}, "takes 1 or 2, not True"),
        ({"knobs": 2}, "options must be like"),
        ("knobs.scale=2", "options must be like"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ArchfitError, match=cause):
        choice_for(options=options)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [("lambda device: 1 / 0", "ZeroDivisionError"), ("[0.5]", "[0.5]"), ("[]", "no value on cpu")],
)
def test_bad_choices_count_against_their_backend(plug, choices, cause):
    plug("bad", offering(f"backend(priority=2000, options={{'a': core.Option({choices})}})"))
    assert cause in reason(choice_for(), "bad.fast")


def test_options_reach_the_child_and_have_verdicts_of_their_own(cache):
    keywords = {"force": "knobs.wide", "verify": "always"}
    assert choice_for(**keywords)["verification"] == "verified"
    with pytest.raises(ArchfitError, match=r"failed verification: .* is off by 1"):
        choice_for(options={"knobs": {"scale": 2}}, **keywords)
    verdicts = [json.loads(file.read_text()) for file in cache()]
    passed = {v["identity"]["options"]["scale"]: v["failure"] is None for v in verdicts}
    assert passed == {1: True, 2: False}


def test_the_command_line(archfit):
    plan = ("plan", "--device", "cpu", "--option", "knobs.scale=2", "--option")
    assert "with scale=2, exact=False" in archfit(*plan, "knobs.exact=false")[1]
    for item, cause in (("scale=2", "PLUGIN.NAME=VALUE"), ("knobs.scale=1", "two values")):
        status, _, error = archfit(*plan, item)
        assert status == 2
        assert cause in error
    assert "option knobs.scale; option knobs.exact" in archfit("plugins")[1]


def serve(flags, **settings):
    """Run a command that takes the selection options. Give its keywords and its output."""
    got, app = {}, typer.Typer()
    settings = {"defaults": {"max_context": "auto"}, "vllm_names": True} | settings
    app.command()(with_selection_options(lambda **keywords: got.update(keywords), **settings))
    return got, CliRunner().invoke(app, flags.split(), catch_exceptions=False).output


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--max-context 100", {"max_context": 100}),
        ("--max-model-len 32k", {"max_context": 32000}),
        ("--max-model-len 32K --max-context 32768", {"max_context": 32768}),
        ("--max-model-len 1.001k", {"max_context": 1001}),
        ("--max-model-len -1 --max-context auto --dtype auto", {}),
        ("--max-num-seqs 3 --tensor-parallel-size 2", {"max_batch": 3, "tensor_parallel": 2}),
        ("--max-num-batched-tokens 8K", {"max_step_tokens": 8192}),
        ("--max-step-tokens auto", {"max_step_tokens": "auto"}),
        ("--enable-prefix-caching --prefix-cache", {"prefix_cache": True}),
        ("--no-enable-prefix-caching --kv-cache-dtype auto", {}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_dtype": "fp8"}),
        ("--enforce-eager --dtype half", {"cuda_graphs": False, "dtype": "float16"}),
        (
            "--gpu-memory-utilization 0.57 --dtype float",
            {"memory_limit": "57%", "dtype": "float32"},
        ),
        ("--gpu-memory-utilization 0.9 --memory-limit 90%", {"memory_limit": "90%"}),
    ],
)
def test_vllms_names_become_our_keywords(flags, changes):
    plain, _ = serve("", vllm_names=False)
    assert serve(flags)[0] == plain | changes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 8K --max-context auto", "len 8K and --max-context auto contradict"),
        ("--max-num-batched-tokens 1 --max-step-tokens 2048", "--max-step-tokens 2048 contradict"),
        ("--enforce-eager --cuda-graphs", "--enforce-eager and --cuda-graphs contradict"),
        ("--no-enable-prefix-caching --prefix-cache", "--no-enable-prefix-caching and --prefix-c"),
        ("--kv-cache-dtype fp8_e5m2", "takes auto, fp8 or fp8_e4m3, not 'fp8_e5m2'"),
        ("--max-step-tokens all", "--max-step-tokens takes a number or auto, not 'all'"),
        ("--gpu-memory-utilization 90", "at most 1, not 90"),
        ("--max-model-len 1.5K", "--max-model-len takes a number of tokens"),
        ("--max-context all", "--max-context takes a number or auto, not 'all'"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    with pytest.raises(ArchfitError, match=cause):
        serve(flags)


def test_help_shows_a_commands_own_defaults_and_names():
    _, ours = serve("--help", defaults={"max_context": 777})
    _, usual = serve("--help", defaults={}, vllm_names=False)
    assert ["777" in text for text in (ours, usual)] == [True, False]
    assert ["4096" in text for text in (ours, usual)] == [False, True]
    assert ["--max-num-seqs" in text for text in (ours, usual)] == [True, False]


def test_only_serve_and_chat_default_to_the_prefix_cache_and_an_automatic_step():
    for name, command in typer.main.get_command(archfit_app).commands.items():
        defaults = {each.name: each.default for each in command.params}
        if "prefix_cache" in defaults:
            expected = (True, "auto") if name in ("serve", "chat") else (False, 2048)
            assert (defaults["prefix_cache"], defaults["max_step_tokens"]) == expected


def test_every_command_takes_an_automatic_context(archfit):
    model = ROOT / "benchmarks/configs/Qwen3.5-4B"
    _, output, _ = archfit("plan", model, "--device", "h100", "--max-context", "auto", "--json")
    assert json.loads(output)["model"]["max_context"] == 262144
