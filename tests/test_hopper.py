"""What the backends for sm_90a have in common: their machine code, and compute-sanitizer."""

import re
from pathlib import Path

import attrs
import pytest
import torch

pytest.importorskip("triton")

import core
from core import cuda
from core.device import PROFILES
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from core.testing.trial import offer_for
from support import ROOT
from support.architectures import repeats
from support.hopper import decode_on_paper, dry_run
from support.rig import here, needs_nvrtc
from support.sanitizer import run_sanitized
from support.sass import disassemble_all

MODELS = {
    "dense.hopper": [("Qwen3.5-4B", None)],
    "gdn.hopper": [("Qwen3.5-4B", None), ("Qwen3.5-27B-NVFP4", None)],
    "paged_attention.hopper": [
        ("Qwen3.5-4B", None),
        ("Qwen3.5-35B-A3B", None),
        ("Qwen3.5-35B-A3B", "fp8"),
        ("Llama-3.1-8B-AWQ", None),
        ("Llama-3.1-8B-AWQ", "fp8"),
        ("gemma-4-26B-A4B", None),
        ("gpt-oss-20b", None),
    ],
}


@needs_nvrtc
@pytest.mark.parametrize("backend", MODELS)
def test_no_kernel_of_a_real_model_spills_or_has_an_odd_descriptor(backend, tmp_path):
    with dry_run() as recipes:
        for model, kv_dtype in MODELS[backend]:
            config = ROOT / "benchmarks/configs" / model
            selection = core.select_backends(config, device="h200", kv_dtype=kv_dtype)
            served = [r for r, choice in selection.choices.items() if choice.winner.name == backend]
            assert served
            for request in served:
                decode_on_paper(backend, request, [1])
                decode_on_paper(backend, request, (8, 16, 32, 64))
                if request.op == "gemm":
                    decode_on_paper(backend, request, (128, 2048))
    require_sound_code(recipes, tmp_path)


@needs_nvrtc
def test_no_attention_kernel_for_drafts_spills_or_has_an_odd_descriptor(tmp_path):
    """The first three cases have teams of every size."""
    backend, h200 = "paged_attention.hopper", PROFILES["h200"]
    cases = [("Qwen3.5-4B", None, 6), ("Qwen3.5-35B-A3B", "fp8", 4), ("gemma-4-26B-A4B", None, 2)]
    cases += repeats(*((*model, rows) for model in MODELS[backend] for rows in (2, 3, 4, 6, 8)))
    with dry_run() as recipes:
        for model, kv_dtype, rows in cases:
            config = ROOT / "benchmarks/configs" / model
            plan = core.select_backends(config, device=h200, kv_dtype=kv_dtype)
            for plain in (request for request in plan.choices if request.op == "attention"):
                request = attrs.evolve(plain, draft_rows=rows)
                exercise = exercise_for(
                    request, Rng(torch.device("cpu")), Reach(rows=256, sequences=32)
                )
                op = offer_for(backend, request).build(request, exercise.weights(), h200)
                for sequences in (1, 32):
                    op(*exercise.drafts("", [1] * sequences, rows).make_arguments())
    require_sound_code(
        [recipe for recipe in recipes if dict(recipe[2]).get("ROWS", 1) > 1], tmp_path
    )


def require_sound_code(recipes, tmp_path):
    """A descriptor is a pair of registers, so `desc[UR1]` is an illegal instruction.

    ptxas 13.0 can emit it for cp.async with a cache policy, which streaming.cuh works around.
    """
    binaries = {
        f"{source.name} with {dict(defines)}": cuda.compile(source, target, dict(defines))
        for source, target, defines in recipes
    }
    listings = disassemble_all([binary.cubin for binary in binaries.values()], tmp_path)
    for (which, binary), listing in zip(binaries.items(), listings, strict=True):
        assert not re.findall(r".*\bdesc\[UR\d*[13579]\].*", listing), which
        assert set(re.findall(r"(\d+) bytes spill", binary.log)) == {"0"}, which
        assert "serialized" not in binary.log, which
    assert any(re.search(r"LDGSTS.*\bdesc\[UR\d+\]", listing) for listing in listings)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if here().arch != "sm_90":
        pytest.skip("needs Hopper")
    run_sanitized(tool, Path(__file__).with_name("launch_hopper_kernels.py"))
