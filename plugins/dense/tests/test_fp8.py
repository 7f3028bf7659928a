"""E4 and E6 are faults seen in other engines."""

import attrs
import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime import interpreter

import core
from archfit_dense.fp8 import W8A8Gemm, WeightOnlyGemm
from core import testing
from core.ops import Fp8Weight, GemmRequest, GemmWeights, Norm
from core.testing.exercises import Reach
from core.testing.rig import Rig
from core.testing.tensors import Rng
from core.testing.trial import Trial, offer_for
from support import described_gpu, relative_error
from support.architectures import compiled_on
from support.rig import DTYPES, HALF, ON_GPU, WHERE, randn, trial

WEIGHT_ONLY, W8A8 = "dense.fp8_weight_only", "dense.fp8_w8a8"
E4M3, NORM = torch.float8_e4m3fn, Norm(1e-5, 1.0)
ODD = {"in_features": 77, "out_features": 5, "norm": NORM, "bias": True, "residual": True}
SMALL = {
    "gated": {"in_features": 320, "out_features": 136, "norm": NORM, "swiglu": True, "bias": True},
    "split": {"in_features": 1100, "out_features": 8, "residual": True, "alpha": 0.22},
}
WIDE = {"in_features": 2048, "out_features": 12288, "norm": NORM, "swiglu": True}
LONG = {"in_features": 17408, "out_features": 2048, "residual": True}
ROWS = [1, 3, 17, 65]  # one for each path


def fp8(dtype, **shape):
    return GemmRequest(dtype=dtype, format="fp8", quantized_inputs=True, **shape)


# The interpreter is slow, so there one shape takes every call of the kit, and the others a few.
GEMMS = [fp8("float16", max_rows=300 if ON_GPU else 18, **ODD)]
GEMMS += [fp8(HALF, max_rows=512, **shape) for shape in (WIDE, LONG) if ON_GPU]
# Few outputs give the longest tiles and the most stages, and so take the most shared memory.
GATED = fp8("bfloat16", max_rows=66, in_features=768, out_features=256, swiglu=True)
ADDED = fp8("bfloat16", max_rows=66, in_features=768, out_features=256, residual=True)
# Ampere decodes the bits itself, and Ada rounds its inputs through float16.
COMPILED = {
    WEIGHT_ONLY: compiled_on(rtx3090=[GATED], h100=[GATED]),
    W8A8: compiled_on(rtx4090=[ADDED], b200=[ADDED]),
}

# A card of that kind, which any later one can stand in for.
PATHS = {
    "decoded bits": (WeightOnlyGemm, (8, 0)),
    "weight-only": (WeightOnlyGemm, (8, 9)),
    "w8a8": (W8A8Gemm, (8, 9)),
}


@pytest.fixture(autouse=True)
def e4m3_as_on_a_gpu(monkeypatch):
    """As for Ada, through float16. The interpreter's own rounding misplaces ties and carries."""
    convert = interpreter._convert_float

    def converted(values, source, target, rounding):
        if target != tl.float8e4nv:
            return convert(values, source, target, rounding)
        return torch.tensor(values).clamp(-448, 448).half().to(E4M3).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", converted)


@pytest.fixture(params=PATHS)
def build(request):
    """(dtype, values, scales, input scale) -> the product, and the weight"""
    kind, capability = PATHS[request.param]
    if ON_GPU and torch.cuda.get_device_capability() < capability:
        pytest.skip("needs FP8 tensor cores")

    def build(dtype, values, scales, input_scale):
        weight = Fp8Weight(
            values=values.to(WHERE, E4M3),
            scales=scales.to(WHERE),
            input_scale=torch.tensor(input_scale, device=WHERE),
        )
        gemm = fp8(dtype, in_features=values.shape[1], out_features=len(values))
        device = described_gpu(capability, shared_memory=101_376, multiprocessors=4)
        return kind(gemm, GemmWeights(weight), device), weight

    return build


@pytest.mark.parametrize(
    "case",
    [c for name in COMPILED for c in testing.cases(name, GEMMS, compiled=COMPILED[name])],
    ids=str,
)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("backend", [WEIGHT_ONLY, W8A8])
@pytest.mark.parametrize("shape", SMALL)
def test_each_path_matches_the_reference(backend, shape):
    gemm = trial(backend, fp8(HALF, **SMALL[shape]))
    counts = [*ROWS, 130] if ON_GPU or shape == "split" else ROWS
    gemm.check(call for rows in counts for call in gemm.exercise.step(rows))


@pytest.mark.parametrize(
    ("device", "quantized_inputs", "winner"),
    [
        ("a100", True, WEIGHT_ONLY),
        ("orin", True, WEIGHT_ONLY),
        ("rtx4090", True, W8A8),
        ("h200", True, W8A8),
        ("h200", False, WEIGHT_ONLY),
        ("gb10", True, W8A8),
    ],
)
def test_inputs_are_rounded_where_the_card_and_the_weights_allow(device, quantized_inputs, winner):
    request = attrs.evolve(GEMMS[0], quantized_inputs=quantized_inputs)
    selection = core.select_backends(requests=[request], device=device)
    assert selection.choices[request].winner.name == winner


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else [HALF], ids=str)
@pytest.mark.parametrize("rows", ROWS)
def test_every_weight_is_decoded_exactly(build, dtype, rows):
    values = torch.arange(256, dtype=torch.uint8).view(E4M3).float().nan_to_num()
    gemm, weight = build(dtype, values.view(8, 32), torch.ones(8), 1.0)
    picks = torch.arange(-(-32 // rows) * rows, device=WHERE) % 32
    found = [gemm(x) for x in torch.eye(32, dtype=dtype, device=WHERE)[picks].split(rows)]
    assert torch.equal(torch.cat(found).float(), weight.dequantize().T[picks])


@pytest.mark.parametrize("build", ["w8a8"], indirect=True)
@pytest.mark.parametrize("rows", ROWS)
# Ties, and near ones. The interpreter lacks the fused multiply-add that the last scales take.
@pytest.mark.parametrize("scale", [0.25, 0.24999, *[3 / 448, 5 / 448, 0.0371] * ON_GPU])
def test_inputs_are_rounded_as_the_reference_rounds_them(build, rows, scale):
    """Every value of eight bits, from below half the least step to beyond the largest."""
    exact = (torch.arange(128, 256) * 2.0 ** torch.arange(-25, 3)[:, None]).flatten()
    x = torch.cat([exact, -exact]).to(WHERE, HALF).view(-1, 128)
    if not ON_GPU:
        x = x[16:56:12]
    gemm, weight = build(HALF, torch.eye(128), torch.ones(128), scale)
    for part in x.repeat(-(-rows // len(x)), 1).split(rows):
        assert torch.equal(gemm(part), weight.round_inputs(part).to(HALF))


@pytest.mark.parametrize("rows", [0, *ROWS])
def test_e4_zeros_give_exact_zeros(build, rows):
    values, scales = 100 * torch.randn(4, 64), torch.tensor([1e-3, 0, 1e-3, 1e-3])
    values[0] = 0
    x = randn(rows, 64, dtype=HALF)
    x[1:2] = 0
    found = build(HALF, values.clamp(-448, 448), scales, 0.02)[0](x)
    assert found.shape == (rows, 4)
    assert not found[:, :2].any()
    assert not found[1:2].any()
    assert found[2:, 2:].all()


@pytest.mark.parametrize("build", ["w8a8"], indirect=True)
@pytest.mark.parametrize("rows", ROWS)
def test_an_input_scale_of_zero_gives_zeros(build, rows):
    gemm, _ = build(HALF, torch.ones(4, 64), torch.ones(4), 0.0)
    assert not gemm(randn(rows, 64, dtype=HALF)).any()


@pytest.mark.parametrize("rows", ROWS)
def test_e6_a_long_sum_of_one_sign_neither_overflows_nor_drifts(build, rows):
    """Unscaled it passes 65,504, and summed on Hopper's FP8 tensor cores alone it falls short."""
    inputs = 8192 if ON_GPU else 256
    values = 224 + 224 * torch.rand(8, inputs)
    gemm, weight = build(torch.float16, values, torch.full((8,), 1e-5), 0.125)
    x = weight.round_inputs(16 + 16 * torch.rand(rows, inputs, device=WHERE))
    assert relative_error(gemm(x.half()), x.double() @ weight.dequantize().double().T) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_path_of_cards_below_sm_89_on_this_one(dtype):
    request = fp8(dtype, max_rows=300, in_features=2048, out_features=1024, norm=NORM, swiglu=True)
    device = attrs.evolve(described_gpu((8, 0), shared_memory=101_376), index=0)
    gemm = Trial(offer_for(WEIGHT_ONLY, request), request, device, Reach(rows=300, sequences=1))
    gemm.check(call for rows in ROWS for call in gemm.exercise.step(rows))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [WEIGHT_ONLY, W8A8])
@pytest.mark.parametrize("rows", [64, 512])
def test_weights_stay_in_place_and_calls_within_their_workspace(backend, rows):
    request = fp8(HALF, max_rows=rows, **LONG)
    rig = Rig.at_hand(offer_for(backend, request), request)
    weight = Rng(WHERE).weight(request, request.out_features, request.in_features)
    x = randn(rows, request.in_features, dtype=HALF)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = rig.offer.build(request, GemmWeights(weight), rig.device)(x)
    taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert taken <= result.nbytes + rig.offer.backend.workspace(request, rig.device)
