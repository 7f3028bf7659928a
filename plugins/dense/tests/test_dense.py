import pytest
import torch

pytest.importorskip("triton")

from archfit_dense.gemm import FusedGemm
from core import testing
from core.ops import DenseWeight, GemmRequest, GemmWeights, LayerOpsRequest, Norm
from core.testing.tensors import widen
from support import described_gpu, relative_error
from support.architectures import compiled_on
from support.rig import DTYPES, HALF, ON_GPU, WHERE, randn, reference, trial

NORM = Norm(1e-5, 1.0)
SMALL = [
    {"in_features": 256, "out_features": 64},
    {"in_features": 320, "out_features": 520, "norm": NORM, "bias": True},
    {"in_features": 128, "out_features": 600, "norm": Norm(1e-6), "swiglu": True},
    {"in_features": 2200, "out_features": 38, "swiglu": True, "bias": True},
    {"in_features": 2304, "out_features": 72, "residual": True, "alpha": 0.22},
    {"in_features": 77, "out_features": 5, "norm": NORM, "bias": True, "residual": True},
    {"in_features": 256, "out_features": 1, "norm": NORM},
]
LARGE = [
    {"in_features": 2560, "out_features": 18432, "norm": NORM, "swiglu": True},
    {"in_features": 9216, "out_features": 2560, "residual": True},
    {"in_features": 2560, "out_features": 12352, "norm": NORM},
]
GEMMS = [GemmRequest(dtype=dtype, max_rows=66, **shape) for dtype in DTYPES for shape in SMALL]
GEMMS += [GemmRequest(dtype=HALF, **shape) for shape in LARGE if ON_GPU]
# One that is whole and one in parts. Few outputs give the most stages, and so take the most shared
# memory, and they give the cards of one architecture the same kernels.
WHOLE, IN_PARTS = [
    GemmRequest(dtype="bfloat16", max_rows=64, **shape | {"in_features": k, "out_features": 128})
    for shape, k in zip(LARGE, (896, 6144), strict=False)
]
COMPILED = compiled_on(rtx3090=[WHOLE], h100=[IN_PARTS])  # Hopper's launches are dependent
GLUE = [LayerOpsRequest(dtype=dtype, max_rows=9) for dtype in ("bfloat16", "float16", "float32")]


@pytest.mark.parametrize(
    "case",
    [
        *testing.cases("dense.fused", GEMMS, compiled=COMPILED),
        *testing.cases("dense.triton", GLUE, compiled=compiled_on(t4=GLUE[:1], h100=GLUE[:1])),
        *testing.cases("dense.cublas"),
    ],
    ids=str,
)
def test_contract(case):
    case.run()


@pytest.mark.parametrize("request_", GEMMS[: len(SMALL)], ids=str)
def test_no_rows_give_no_rows(request_):
    fused = trial("dense.fused", request_)
    (call,) = fused.exercise.step(0)
    assert fused.op(*call.make_arguments()).shape == (
        0,
        request_.out_features // (1 + request_.swiglu),
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_a_huge_float16_activation_is_normed_without_overflow(rows):
    request = GemmRequest(dtype=torch.float16, in_features=64, out_features=16, norm=NORM)
    weights = GemmWeights(
        DenseWeight(randn(16, 64, dtype=torch.float16)), norm=torch.full((64,), 9.0, device=WHERE)
    )
    x = randn(rows, 64, dtype=torch.float16)
    x[:, 3] = 60_000
    expected = reference(widen(request), widen(weights))(x.float())
    assert relative_error(FusedGemm(request, weights, described_gpu((8, 0)))(x), expected) < 2e-3
