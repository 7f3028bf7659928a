"""Int4 on QPN: its declarations, the kit's cases, its code for Volta, and its memory."""

import functools
import gc

import attrs
import pytest
import torch

import core
from archfit_awq_qpn import qpn
from core import cuda, testing
from core.cuda import cache, kernel
from core.cuda.qpn import moe
from core.cuda.qpn.gemm import QpnGemm
from core.device import PROFILES
from core.ops import Norm
from support.architectures import compiled_on
from support.qpn import routed, weights_of
from support.rig import here, needs_nvrtc, randn
from support.volta_compiler import compile_for_volta, nvrtc_12

from . import qpn_oracle as oracle
from .qpn_rig import VARIANTS, Layer, dense, each_layout, mixture

pytestmark = needs_nvrtc

V100 = PROFILES["v100"]
GEMM = dense(704, 77, 64, max_rows=200)
MOE = mixture(192, 64, 64, experts=12, top_k=3, max_rows=200)
SMALL = [attrs.evolve(request, max_rows=2) for request in (GEMM, MOE)]
COMPILED = compiled_on(t4=SMALL, h100=SMALL)
REQUESTS = [
    dense(2560, 1078, 128, norm=Norm(1e-5, 1.0), swiglu=True, bias=True, max_rows=300),
    dense(70, 77, None, zero_points=False, residual=True, alpha=0.22, max_rows=100),
    mixture(2560, 160, 32, experts=64, top_k=10, max_rows=300),
    mixture(70, 38, None, experts=5, top_k=3, zero_points=False, renormalize=False, max_rows=100),
]


@pytest.mark.parametrize("case", testing.cases("awq_qpn.qpn", REQUESTS, compiled=COMPILED), ids=str)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("profile", ["v100", "t4"])
def test_volta_and_turing_get_it_with_4_byte_records(profile):
    selection = core.select_backends(requests=[GEMM, MOE], device=profile)
    choices = [choice for choice in selection.to_dict()["choices"] if choice["op"] != "layer_ops"]
    assert [choice["backend"] for choice in choices] == ["awq_qpn.qpn"] * 2
    assert [choice["options"]["metadata_bytes"] for choice in choices] == [4, 4]


def test_its_limits_are_named():
    (reason,) = qpn.gemm_backend().limits(dense(96, 8, 48), V100)
    assert "multiple of 32 or a whole row, not 48" in reason
    (reason,) = qpn.moe_backend().limits(mixture(96, 96, 96, experts=9000, top_k=1), V100)
    assert "at most 8192 experts" in reason


def test_3_byte_records_save_what_they_should_of_a_qwen_rank():
    request = mixture(2560, 160, 32, experts=512, top_k=10)
    wide, compact = (
        qpn.moe_backend().weight_bytes(request, V100, metadata_bytes=size, w13_reader="scalar")
        for size in (4, 3)
    )
    assert wide == 512 * (409_600 + 204_800 + 102_400 + 51_200)
    assert 48 * (wide - compact) == 943_718_400


@pytest.mark.gpu
def test_the_code_for_volta_on_this_gpu(monkeypatch):
    """As PTX, which the driver compiles for whatever is here. Without NVRTC 12, Turing's."""

    def as_ptx(source, target, defines):
        if target == "sm_70":
            return compile_for_volta(source, defines).ptx.encode() + b"\0"
        return cuda.compile(source, target, defines).ptx.encode() + b"\0"

    monkeypatch.setattr(cache, "cubin", as_ptx)
    monkeypatch.setattr(kernel, "_cubin", functools.cache(kernel._cubin.__wrapped__))
    device = attrs.evolve(PROFILES["v100" if nvrtc_12() else "t4"], index=here().index)
    print(f"running the PTX for {device.arch}")

    weights, x = weights_of(GEMM), randn(11, GEMM.in_features, dtype=torch.float16)
    for gemm in each_layout(GEMM, weights, device):
        oracle.product(x, weights.weight).require(gemm(x))
    weights = weights_of(MOE)
    route = moe.build(MOE, weights, device, *VARIANTS[0]).route
    for variant in VARIANTS:
        layer = Layer(MOE, weights, variant, device)
        for tokens in (1, 9):
            x, logits = routed(MOE, tokens)[0], randn(tokens, MOE.experts, dtype=torch.float16)
            ids, shares = route(logits)
            assert torch.equal(logits.gather(1, ids.long()), logits.topk(MOE.top_k).values)
            oracle.require_stages(weights, x, ids, shares, *layer(x, ids, shares))


@pytest.mark.gpu
def test_packing_and_calls_stay_within_what_is_declared():
    def peak_of(function, *arguments):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = function(*arguments)
        return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    request, backend = dense(4096, 9000, 128, max_rows=200), qpn.gemm_backend()
    gemm, peak = peak_of(QpnGemm, request, weights_of(request), here(), 4)
    assert peak == backend.weight_bytes(request, here(), metadata_bytes=4)
    x = randn(200, 4104, dtype=torch.float16)[:, :4096]
    gemm(x)  # after which cuBLAS has its own workspace
    out, peak = peak_of(gemm, x)
    assert peak - out.nbytes <= backend.workspace(request, here()) + 2**20

    request, backend = REQUESTS[2], qpn.moe_backend()
    options = {"metadata_bytes": 3, "w13_reader": "cooperative"}
    built, peak = peak_of(moe.build, request, weights_of(request), here(), *options.values())
    assert peak == backend.weight_bytes(request, here(), **options)
    projected = randn(300, 2560 + 64, dtype=torch.float16)
    out, peak = peak_of(built, *projected.split([2560, 64], dim=1))
    assert peak - out.nbytes <= backend.workspace(request, here())
