"""Options: from the caller or the command line to `build`, the plan and the verdicts."""

import json

import pytest
import torch

import core
from core import ArchfitError, ops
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
