import pytest
import torch

from core.cuda.qpn import sizes
from core.cuda.qpn.layout import gemm_layout
from core.cuda.qpn.packing import pack
from core.ops import GemmWeights, Int4Weight
from core.testing.tensors import same_bits
from support.qpn import weights_of
from support.rig import WHERE, here, randn

from . import qpn_oracle as oracle
from .qpn_rig import dense, each_layout

pytestmark = pytest.mark.gpu

SHAPES = {
    "f4": dense(12_800, 96, 128),
    "f2-16": dense(2048, 16, 128),
    "f2-96": dense(2560, 96, 32, zero_points=False),
    "f2-10944": dense(10_944, 77, 64),
    "one step": dense(32, 1, 32),
    "groups across warps": dense(1440, 40, 96),
    "whole row": dense(4096, 64, None),
    "ragged row": dense(1102, 77, None, zero_points=False),
    "two inputs": dense(2, 33, None),
}


def bytes_on_gpu(values):
    return torch.tensor(values, dtype=torch.uint8, device=WHERE)


@pytest.mark.parametrize("request_", SHAPES.values(), ids=SHAPES)
def test_both_layouts_agree_and_are_within_the_bound(request_):
    weights = weights_of(request_)
    wide, compact = each_layout(request_, weights)
    for rows in (*range(1, 10), 64, 65):
        x = randn(rows, request_.in_features, dtype=torch.float16)
        oracle.product(x, weights.weight).require(found := wide(x))
        assert same_bits(found, compact(x))


def test_subnormal_inputs_and_results():
    request = dense(256, 64, 32)
    weights, x = weights_of(request), randn(8, 256, dtype=torch.float16, scale=1e-6)
    for gemm in each_layout(request, weights):
        oracle.product(x, weights.weight).require(gemm(x))


@pytest.mark.parametrize(("size", "record"), [(4, "1f217bac"), (3, "1f2107")])
def test_the_packed_bytes(size, record):
    weight = Int4Weight(
        codes=bytes_on_gpu([[0x10, 0x32, 0x54, 0x76] * 4] * 32),
        scales=bytes_on_gpu([[0x1F, 0x21]] * 32).view(torch.float16),
        zeros=bytes_on_gpu([[7]] * 32),
    )
    codes, metadata = pack(weight, gemm_layout(dense(32, 32, 32), size), here()).values()
    assert codes.flatten().tolist() == [0x75316420] * 128
    assert bytes(metadata.flatten().tolist()).hex() == record * 32


def test_every_code_and_zero_point_under_every_scale_is_exact():
    """From 0 and the subnormals up to 4094, with either sign. One-hot rows read the weights."""
    scales = torch.arange(0x6C00, dtype=torch.int16, device=WHERE).view(torch.float16)
    scales[1::3] *= -1
    weight = Int4Weight(
        codes=bytes_on_gpu(list(bytes.fromhex("1032547698badcfe"))).repeat(len(scales), 32),
        scales=scales[:, None].repeat(1, 16),
        zeros=bytes_on_gpu(list(range(16))).repeat(len(scales), 1),
    )
    expected, eye = oracle.decoded(weight).T, torch.eye(512, dtype=torch.float16, device=WHERE)
    assert not torch.equal(expected, weight.dequantize().half().T)
    for gemm in each_layout(dense(512, len(scales), 32), GemmWeights(weight)):
        assert torch.equal(gemm(eye), expected)
        assert torch.equal(torch.cat(list(map(gemm, eye.split(sizes.MAX_DIRECT_ROWS)))), expected)


def test_dequantizing_in_several_chunks_with_a_ragged_last_one(monkeypatch):
    monkeypatch.setattr(sizes, "_SLAB_VALUES", 2 * 32 * 192)
    request = dense(192, 141, 64)
    weights, x = weights_of(request), randn(70, 192, dtype=torch.float16)
    for gemm in each_layout(request, weights):
        oracle.product(x, weights.weight).require(gemm(x))


def test_a_row_in_passes_does_not_depend_on_the_others():
    request = SHAPES["ragged row"]
    x = randn(19, request.in_features, dtype=torch.float16)
    x[1::2] = torch.nan
    for gemm in each_layout(request, weights_of(request)):
        assert torch.equal(gemm(x)[::2], torch.cat([gemm(row[None]) for row in x[::2]]))


@pytest.mark.parametrize("rows", [0, 4, 70])
def test_strides_autocast_and_autograd_change_nothing(rows):
    request = dense(64, 40, 32)
    gemm, _ = each_layout(request, weights_of(request))
    wide = randn(rows, 131, dtype=torch.float16)
    for x in (wide[:, 1:65], wide[:, 3::2], wide.flatten()[1 : 1 + rows * 64].view(rows, 64)):
        expected = gemm(x.clone(memory_format=torch.contiguous_format))
        assert expected.shape == (rows, 40)
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(gemm(x), expected)
            assert torch.equal(gemm(x.clone().requires_grad_()), expected)
