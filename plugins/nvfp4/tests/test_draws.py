"""The draws that ship with the plugin."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import archfit_nvfp4
import core
from support import ROOT

PACKAGE = Path(archfit_nvfp4.__file__).parent
DRAWS = sorted((PACKAGE / "draws").glob("*.json"))
MODEL = ROOT / "benchmarks/configs/Qwen3.5-27B-NVFP4"

START = """
import hashlib, json, sys, torch, core
from core.cuda import compiler
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from core.tuning.tactics import buckets_up_to

compiled, compile = [], compiler.compile
compiler.compile = lambda *arguments: compiled.append(1) or compile(*arguments)
selection, bits = core.select_backends(sys.argv[1]), hashlib.sha256()
for request in (request for request in selection.choices if request.weight_format == "nvfp4"):
    exercise = exercise_for(request, Rng(torch.device("cuda", 0)), Reach(rows=2048, sequences=1))
    linear = selection.build(request, exercise.weights())
    for rows in buckets_up_to(2048):
        bits.update(linear(*exercise.step(rows)[0].make_arguments()).view(torch.uint8).cpu().numpy())
print(json.dumps({"bits": bits.hexdigest(), "compiled": len(compiled)}))
"""


def tuning_of(selection):
    return [c["tuning"] for c in selection.to_dict()["choices"] if c["format"] == "nvfp4"]


def test_every_draw_is_intact_and_of_these_kernels():
    """After a change to the kernels, make the H200's anew, as the plugin's README says."""
    assert DRAWS
    for draw in DRAWS:
        core.verify_draw(draw)


def test_a_changed_kernel_makes_a_draw_stale(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    with (copy / "weight_only" / "gemm.cu").open("a") as source:
        source.write("constexpr int kChanged = 1;\n")
    command = [sys.executable, "-m", "core.cli", "tune", "--verify", DRAWS[0]]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "stale: sources" in done.stderr


def test_the_h200_has_every_plan_pinned_and_an_h100_is_told_why_not():
    h200 = tuning_of(core.select_backends(MODEL, device="h200"))
    assert [(t["plans"]["pinned"], t["plans"]["missing"]) for t in h200] == [(16, 0)] * 4
    for tuning in tuning_of(core.select_backends(MODEL, device="h100")):
        assert tuning["plans"]["pinned"] == 0
        assert "gpu" in tuning["passed_over"][0]["fields"]


@pytest.mark.gpu
def test_fresh_processes_tune_nothing_and_agree_and_a_second_start_compiles_nothing(tmp_path):
    if not all(tuning["draws"] for tuning in tuning_of(core.select_backends(MODEL))):
        pytest.skip("no draw ships for this GPU and toolchain")

    def start(folder):
        environment = os.environ | {"ARCHFIT_CACHE_DIR": str(tmp_path / folder)}
        command = [sys.executable, "-P", "-c", START, MODEL]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)

    one, other = (json.loads(run.communicate()[0]) for run in [start("one"), start("other")])
    again = json.loads(start("one").communicate()[0])
    assert one["bits"] == other["bits"] == again["bits"]
    assert one["compiled"] > again["compiled"] == 0
    assert {folder.name for folder in tmp_path.glob("*/*")} == {"kernels"}
