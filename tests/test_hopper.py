"""What the backends for sm_90a have in common: their machine code, and compute-sanitizer."""

import re
from pathlib import Path

import pytest

pytest.importorskip("triton")

import core
from core import cuda
from support import ROOT
from support.hopper import decode_on_paper, dry_run
from support.rig import here, needs_nvrtc
from support.sanitizer import run_sanitized
from support.sass import disassemble_for_hopper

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
    """A descriptor is a pair of registers, so `desc[UR1]` is an illegal instruction.

    ptxas 13.0 can emit it for cp.async with a cache policy, which streaming.cuh works around.
    """
    with dry_run() as recipes:
        for model, kv_dtype in MODELS[backend]:
            config = ROOT / "benchmarks/configs" / model
            selection = core.select_backends(config, device="h200", kv_dtype=kv_dtype)
            served = [r for r, choice in selection.choices.items() if choice.winner.name == backend]
            assert served
            for request in served:
                decode_on_paper(backend, request, [1])
                decode_on_paper(backend, request, (8, 16, 32, 64))
    binaries = {
        f"{source.name} with {dict(defines)}": cuda.compile(source, target, dict(defines))
        for source, target, defines in recipes
    }
    listings = disassemble_for_hopper([binary.cubin for binary in binaries.values()], tmp_path)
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
