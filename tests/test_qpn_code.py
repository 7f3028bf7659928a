"""What QPN compiles and keeps in every format, and the models that it serves. No GPU is needed."""

import re
import weakref
from pathlib import Path

import pytest
import torch

import core
from core import cuda
from core.cuda import qpn
from core.device import PROFILES
from core.testing.tensors import leaves
from support import SHARED, needs_shared
from support.architectures import EVERY
from support.hopper import dry_run
from support.qpn import GEMMS, MIXTURES, each_variant, sums_allowed_in_float16, weights_of
from support.rig import needs_nvrtc
from support.sass import loops_of, spills
from support.volta_compiler import FOLDER, compile_for_volta, disassemble, skip_without_nvrtc_12

V100 = PROFILES["v100"]
MULTIPLYING = {"gemm", "w13", "w2_and_sum", "grouped"}


@pytest.fixture
def recipes():
    # The dry run's own stand-in for a launch would keep its arguments alive.
    with dry_run() as asked, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda.Kernel, "launch", lambda *_, **__: None)
        yield asked


def requests_in(name):
    return [requests[name] for requests in (GEMMS, MIXTURES) if name in requests]


def build_each(name, device):
    for request in requests_in(name):
        each_variant(request, weights_of(request, "cpu"), device)


@needs_nvrtc
@pytest.mark.parametrize("name", MIXTURES)
def test_on_volta_the_inner_loops_use_tensor_cores_and_nothing_spills(name, recipes, tmp_path):
    skip_without_nvrtc_12()
    build_each(name, V100)
    if name in GEMMS:
        assert {*Path(qpn.__file__).parent.glob("*.cu")} < {source for source, *_ in recipes}

    seen = set()
    for source, _, defines in recipes:
        binary = compile_for_volta(source, dict(defines))
        assert not spills(binary), binary.log
        if "mma.sync" not in binary.ptx:
            continue
        for function, code in disassemble(binary.cubin, tmp_path).items():
            seen.add(function)
            assert not re.search(r"\b(LDL|STL|ATOM[GS]?|RED)\b", code), function
            loops = loops_of(code)
            inner = [loop for loop in loops if not any(o in loop for o in loops if o != loop)]
            products = sum(loop.count("HMMA.884") for loop in inner)
            assert 0 < products == code.count("HMMA.884"), function
    assert seen == MULTIPLYING - ({"gemm"} if name not in GEMMS else set())


@needs_nvrtc
@pytest.mark.skipif(not EVERY and FOLDER.exists(), reason="it is the same code as for Volta")
@pytest.mark.parametrize("name", MIXTURES)
def test_on_turing_nothing_spills(name, recipes):
    build_each(name, PROFILES["t4"])
    binaries = [cuda.compile(source, "sm_75", dict(defines)) for source, _, defines in recipes]
    assert not any(map(spills, binaries))


@pytest.mark.parametrize("request_", [*GEMMS.values(), *MIXTURES.values()], ids=str)
@pytest.mark.usefixtures("recipes")
def test_it_keeps_the_bytes_that_it_declares_and_not_the_record(request_):
    weights, is_gemm = weights_of(request_, "cpu"), request_.op == "gemm"
    matrices = (weights.weight,) if is_gemm else (weights.gate_up, weights.down)
    given = [weakref.ref(tensor) for tensor in leaves(matrices)]
    layers = each_variant(request_, weights, V100)
    del weights, matrices
    assert not any(tensor() is not None for tensor in given)

    declared = (qpn.GEMM if is_gemm else qpn.MOE)["weight_bytes"]
    for layer, size in zip(layers, (4, 3, 3), strict=False):
        kept = leaves(tuple(vars(layer).values()) if is_gemm else layer.banks)
        nbytes = sum(tensor.untyped_storage().nbytes() for tensor in kept)
        assert nbytes == declared(request_, V100, metadata_bytes=size)


@pytest.mark.usefixtures("recipes")
@sums_allowed_in_float16()
def test_cublas_sums_in_float32_whatever_the_program_allows(monkeypatch):
    settings, seen = torch.backends.cuda.matmul, []

    def allowed():
        return settings.allow_fp16_accumulation, settings.allow_fp16_reduced_precision_reduction

    request = GEMMS["nvfp4"]
    (gemm,) = each_variant(request, weights_of(request, "cpu"), V100)
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *_, **__: seen.append(allowed()))
    gemm(torch.zeros(request.max_rows, request.in_features, dtype=torch.float16))
    assert seen == [(False, False)]
    assert allowed() == (True, True)


@pytest.mark.parametrize("name", ["dense", "fp8", "fp8_block", "mxfp4", "nvfp4"])
def test_experts_take_no_more_memory_than_their_records(name):
    sizes = {"hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8}
    group_size = MIXTURES[name].group_size
    request = core.ops.MoeRequest(dtype="float16", format=name, group_size=group_size, **sizes)
    assert qpn.MOE["weight_bytes"](request, V100) == request.record_bytes


def require_kernels_and_graphs(folder, profile, **keywords):
    plan = core.select_backends(folder, device=profile, **keywords).to_dict()
    assert [c["request"] for c in plan["choices"] if c["plugin"] == "reference"] == []
    assert plan["cuda_graphs"]
    return {c["backend"] for c in plan["choices"] if c["op"] in ("gemm", "moe")} - {"dense.cublas"}


@needs_shared
@pytest.mark.parametrize("speculation", ["off", "auto"])
@pytest.mark.parametrize(
    ("name", "profile", "backends"),
    [
        ("Qwen3.6-35B-A3B-NVFP4", "v100", {"dense.fp8_qpn", "nvfp4.qpn", "moe_fused.qpn"}),
        ("Qwen3.6-27B-NVFP4", "v100", {"dense.fp8_qpn", "nvfp4.qpn"}),
        ("Qwen3-30B-A3B", "v100", {"moe_fused.qpn"}),
        ("Qwen3-30B-A3B-FP8", "t4", {"dense.fp8_qpn", "moe_fused.qpn"}),
    ],
)
def test_an_old_card_plans_with_graphs_and_without_references(name, profile, backends, speculation):
    folder = SHARED / "configs" / name
    assert require_kernels_and_graphs(folder, profile, speculation=speculation) == backends


def test_a_plans_text_sets_a_long_label_off_from_its_backend():
    text = str(core.select_backends(requests=[GEMMS["fp8_block"]], device="t4"))
    assert "\ngemm fp8_block dense.fp8_qpn " in text


@needs_shared
def test_a_draft_heads_experts_and_its_4_bit_output_head_have_kernels():
    folder = SHARED / "configs" / "Qwen3.5-35B-A3B"
    found = require_kernels_and_graphs(folder, "v100", speculation="auto")
    assert found == {"awq_qpn.qpn", "moe_fused.qpn"}


@needs_shared
@pytest.mark.parametrize("profile", ["v100", *["t4"] * EVERY])
def test_whatever_an_old_card_does_not_refuse_has_kernels_and_graphs(profile):
    refusals = []
    configs = [*SHARED.glob("configs/*/config.json"), *SHARED.glob("checkpoints/*/config.json")]
    for config in configs:
        try:
            require_kernels_and_graphs(config.parent, profile)
        except core.ArchfitError as error:
            refusals.append(str(error))
    causes = "does not fit|overflow float16|is not supported"
    assert [refusal for refusal in refusals if not re.search(causes, refusal)] == []
    assert len(refusals) < len(configs) / 2
