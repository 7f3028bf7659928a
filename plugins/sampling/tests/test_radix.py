"""The kit, other cards and compute-sanitizer. tests/test_sampling.py checks the distributions."""

from pathlib import Path

import pytest

import core
from core import testing
from core.device import PROFILES
from core.ops import SamplingRequest
from core.testing.exercises import Reach
from core.testing.trial import Trial, offer_for
from support.architectures import compiled_on
from support.rig import ampere_here
from support.sanitizer import TOOLS, run_sanitized
from support.volta_compiler import compile_for_volta, skip_without_nvrtc_12

BACKEND = "sampling.radix"
REQUESTS = [
    SamplingRequest(dtype="float16", vocabulary=17_003, max_rows=40),
    SamplingRequest(dtype="float32", vocabulary=33, max_rows=300),
    SamplingRequest(dtype="bfloat16", vocabulary=8192, max_rows=40),
]
QWEN = SamplingRequest(dtype="bfloat16", vocabulary=248_320, max_rows=32)
COMPILED = compiled_on(t4=REQUESTS[1:2], h100=REQUESTS[2:])


@pytest.mark.parametrize(
    "case", testing.cases(BACKEND, [*REQUESTS, QWEN], compiled=COMPILED), ids=str
)
def test_the_kit(case):
    case.run()


def test_it_compiles_for_volta_and_spills_nothing(monkeypatch):
    """The kit cannot, with the NVRTC that torch brings."""
    skip_without_nvrtc_12()
    recipes = []
    monkeypatch.setattr("core.cuda.kernel._cubin", lambda *recipe: recipes.append(recipe))
    offer_for(BACKEND, REQUESTS[0]).build(REQUESTS[0], None, PROFILES["v100"])
    ((source, target, defines),) = set(recipes)
    assert target == "sm_70"
    assert compile_for_volta(source, dict(defines)).log.count(" 0 bytes spill stores") == 4


@pytest.mark.gpu
def test_the_code_for_cards_without_dependent_launch_is_right():
    with ampere_here() as device:
        trial = Trial(offer_for(BACKEND, QWEN), QWEN, device, Reach(rows=32, sequences=32))
        trial.check(trial.exercise.calls())


def test_a_vocabulary_whose_masses_could_overflow_is_left_to_the_reference():
    request = SamplingRequest(dtype="float16", vocabulary=2**23 + 1, max_rows=1)
    (choice,) = core.select_backends(requests=[request], device="h100").to_dict()["choices"]
    assert choice["plugin"] == "reference"
    assert "at most 8388608 tokens" in str(choice["rejected"])


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_the_sanitizer_finds_nothing(tool):
    run_sanitized(tool, Path(__file__).with_name("launch_sampling_kernels.py"))
