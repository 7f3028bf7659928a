import pytest
import torch

pytest.importorskip("triton")

from archfit_dense.gemm import FusedGemm
from archfit_dense.layer_ops import TritonLayerOps
from core.ops import DenseWeight, GemmRequest, GemmWeights, LayerOpsRequest, Norm
from support import relative_error
from support.compiling import CARDS, shared_memory_by_kernel
from support.inputs import gemm_inputs, gemm_weights
from support.rig import DEVICE, DTYPES, HALF, ON_GPU, TOLERANCE, WHERE, randn, reference, widen

NORM = Norm(1e-5, 1.0)
GEMMS = {
    "plain": {"in_features": 256, "out_features": 64},
    "qkv": {"in_features": 320, "out_features": 520, "norm": NORM, "bias": True},
    "gate-up": {"in_features": 128, "out_features": 600, "norm": Norm(1e-6), "swiglu": True},
    "long-gate-up": {"in_features": 2200, "out_features": 38, "swiglu": True, "bias": True},
    "down": {"in_features": 2304, "out_features": 72, "residual": True, "alpha": 0.22},
    "odd": {"in_features": 77, "out_features": 5, "norm": NORM, "bias": True, "residual": True},
}
LARGE_GEMMS = {
    "qkvz": {"in_features": 2560, "out_features": 12352, "norm": NORM},
    "gate-up": {"in_features": 2560, "out_features": 18432, "norm": NORM, "swiglu": True},
    "down": {"in_features": 9216, "out_features": 2560, "residual": True},
}


def check(request, row_counts):
    weights = gemm_weights(request)
    gemm, oracle = FusedGemm(request, weights, DEVICE), reference(widen(request), widen(weights))
    for rows in row_counts:
        inputs = gemm_inputs(request, rows)
        found = gemm(*inputs)
        assert found.dtype == request.dtype
        assert relative_error(found, oracle(*map(widen, inputs))) < TOLERANCE[request.dtype], rows
        assert torch.equal(found, gemm(*inputs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", GEMMS)
def test_gemm_matches_the_reference_on_every_path(dtype, shape):
    check(GemmRequest(dtype=dtype, **GEMMS[shape]), [0, 1, 2, 17, 64, 65])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE_GEMMS)
def test_gemm_at_a_real_models_size(shape):
    check(GemmRequest(dtype=HALF, **LARGE_GEMMS[shape]), [1, 3, 32, 50, 2048])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_huge_float16_activation_is_normed_without_overflow(rows):
    request = GemmRequest(dtype=torch.float16, in_features=64, out_features=16, norm=NORM)
    weights = GemmWeights(
        DenseWeight(randn(16, 64, dtype=torch.float16)), norm=torch.full((64,), 9.0, device=WHERE)
    )
    x = randn(rows, 64, dtype=torch.float16)
    x[:, 3] = 60_000
    expected = reference(widen(request), widen(weights))(x.float())
    assert relative_error(FusedGemm(request, weights, DEVICE)(x), expected) < 2e-3


def layer_op_calls(dtype):
    """Each op's name and arguments, on strided views."""
    rows, heads = randn(5, 700, dtype=dtype)[:, :600], randn(5, 6, 48, dtype=dtype)
    positions = torch.tensor([0, 1, 9, 4000, -1], dtype=torch.int32, device=WHERE)
    return [
        ("norm", rows, randn(600, dtype=dtype), NORM),
        ("norm", heads[:, ::2], randn(48, dtype=dtype), Norm(1e-6)),
        ("swiglu", rows),
        ("add", rows, randn(600, dtype=dtype), 0.5, randn(5, 600, dtype=dtype)),
        ("add", rows, None, 2.0, None),
        ("rotary", heads[:, ::2], positions, torch.rand(24, device=WHERE)),
        ("rotary", heads[:, ::2], positions, torch.rand(6, device=WHERE)),
        ("gate", heads[:, ::2], heads[:, 1::2]),
        ("gate", rows, randn(5, 9, dtype=dtype)[:, 8:]),
    ]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32 if ON_GPU else HALF], ids=str)
def test_layer_ops_match_the_reference(dtype):
    ours, oracle = TritonLayerOps(DEVICE), reference(LayerOpsRequest(dtype=torch.float32))
    for name, *arguments in layer_op_calls(dtype):
        found = getattr(ours, name)(*arguments)
        expected = getattr(oracle, name)(*map(widen, arguments))
        assert (found.dtype, found.is_contiguous()) == (dtype, True)
        assert relative_error(found, expected) < TOLERANCE[dtype], name


def launch_everything(device):
    for shape in ("gate-up", "down"):
        request = GemmRequest(dtype=torch.bfloat16, **LARGE_GEMMS[shape])
        gemm = FusedGemm(request, gemm_weights(request), device)
        for rows in (1, 16, 32, 64):
            gemm(*gemm_inputs(request, rows))
    for name, *arguments in layer_op_calls(torch.bfloat16):
        getattr(TritonLayerOps(device), name)(*arguments)


@pytest.mark.parametrize("capability", CARDS, ids=str)
def test_kernels_compile_and_fit_shared_memory(capability):
    needs = shared_memory_by_kernel(__file__, capability)
    assert len(needs) == 6
    assert max(needs.values()) <= CARDS[capability], needs
