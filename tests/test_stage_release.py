"""No kernel hands a stage back to the copy engine while it may still be loading from that stage.

The race is too rare to count on in a run, and racecheck misses it. So this reads the machine code.
"""

from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch

pytest.importorskip("triton")

from core import cuda
from core.cuda.weight_only.tactic import CUBLAS
from core.device import PROFILES
from core.ops import GemmRequest, MoeRequest
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from core.testing.trial import offer_for
from support.hopper import decode_on_paper, dry_run, recipes_of
from support.rig import needs_nvrtc
from support.sass import arrivals, disassemble_all

pytestmark = needs_nvrtc

H200, RTX5070 = PROFILES["h200"], PROFILES["rtx5070"]
GEMM = GemmRequest(dtype="bfloat16", in_features=4096, out_features=4096)
INT4 = {"format": "int4", "group_size": 128, "zero_points": True}

RING = """
#include "ptx.cuh"
extern "C" __global__ void ring(float* out, int steps) {
  __shared__ float stage[64];
  __shared__ Barrier full, empty;
  stage[threadIdx.x] = out[threadIdx.x];
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < steps; ++i) {
    full.wait(i % 2);
    const float value = stage[threadIdx.x ^ i];
    RELEASE;
    sum += value;
  }
  out[threadIdx.x] = sum;
}
"""


def overtaken_loads(recipes, device, folder):
    (target, *_) = cuda.targets(device)
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda r: cuda.compile(r[0], target, dict(r[-1])).cubin, recipes))
    listings = disassemble_all(cubins, folder, target.replace("sm_", "SM"))
    found = [load for pair in zip(cubins, listings, strict=True) for load in arrivals(*pair)]
    assert found
    return list(filter(None, found))


@pytest.mark.parametrize("device", [H200, RTX5070], ids=str)
def test_a_bare_arrival_overtakes_a_load_and_a_release_does_not(device, tmp_path):
    (source := tmp_path / "ring.cu").write_text(RING)
    assert overtaken_loads([(source, {"RELEASE": "empty.arrive()"})], device, tmp_path)
    assert not overtaken_loads([(source, {"RELEASE": "release_stage(empty)"})], device, tmp_path)


@pytest.mark.parametrize(
    ("backend", "weights", "device"),
    [
        ("awq_qpn.weight_only", INT4, H200),
        ("awq_qpn.weight_only", INT4, RTX5070),
        ("nvfp4.weight_only", {"format": "nvfp4"}, H200),
        ("dense.fp8_w8a8", {"format": "fp8", "quantized_inputs": True}, RTX5070),
    ],
    ids=str,
)
def test_quantized_gemms(backend, weights, device, tmp_path):
    request = attrs.evolve(GEMM, **weights)
    tunable = offer_for(backend, request).tunable(device)
    narrow = attrs.evolve(request, out_features=128)
    exercise = exercise_for(narrow, Rng(torch.device("cpu")), Reach(rows=1, sequences=1))
    with dry_run() as recipes:
        specialize = tunable.pack(narrow, exercise.weights())
        for rows in (1, 8, 256):
            tactics = tunable.candidates(tunable.key(request, rows))
            for tactic in [tactic for tactic in tactics if tactic != CUBLAS][:2]:
                specialize(tactic)
    assert not overtaken_loads(recipes, device, tmp_path)


@pytest.mark.parametrize("device", ["h200", "rtx5070"])
def test_experts(device, tmp_path):
    request = MoeRequest(dtype="bfloat16", hidden=512, intermediate=512, experts=16, top_k=2)
    recipes = recipes_of("moe_fused.grouped", request, device)
    assert not overtaken_loads(recipes, PROFILES[device], tmp_path)


@pytest.mark.parametrize("inputs", [8, 1000, 4096, 14_336])
def test_hoppers_16_bit_gemv_which_has_no_fence(inputs, tmp_path):
    with dry_run() as recipes:
        decode_on_paper("dense.hopper", attrs.evolve(GEMM, in_features=inputs), [1])
    assert not overtaken_loads(recipes, H200, tmp_path)
