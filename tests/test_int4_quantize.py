"""Quantizing a matrix to int4 at load, as is done to the head for drafts."""

import pytest
import torch

import core
from core.formats import int4, tensors_of
from core.ops import GemmRequest, GemmWeights


def matrix(dtype=torch.float32):
    values = torch.randn(37, 256, generator=torch.Generator().manual_seed(0))
    values[1] = 0
    values[2] = values[2].abs() + 3
    values[3] = -values[2]
    values[4] *= 1e-7
    return values.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [32, 128])
def test_every_value_lands_on_a_nearest_level(dtype, group):
    values = matrix(dtype)
    weight = int4.quantize(values, group)
    sizes = {"in_features": 256, "out_features": 37, "group_size": group}
    request = GemmRequest(dtype=dtype, format="int4", zero_points=True, **sizes)
    GemmWeights(weight).check(request, values.device)
    errors = (weight.dequantize() - values).abs().unflatten(1, (-1, group)).amax(-1)
    assert (errors <= 0.57 * weight.scales.float()).all()  # A rounded scale may clip a little.
    assert (weight.scales[5:].float() <= 2.02 * values[5:].abs().amax().float() / 15).all()
    assert not weight.dequantize()[1].any()
    assert torch.equal(values, matrix(dtype))


def test_slabs_do_not_change_the_result(monkeypatch):
    whole = tensors_of(int4.quantize(matrix(), 64))
    monkeypatch.setattr(int4, "_SLAB_VALUES", 5 * 256)
    torch.testing.assert_close(tensors_of(int4.quantize(matrix(), 64)), whole, rtol=0, atol=0)


def test_rows_must_be_whole_groups():
    with pytest.raises(core.ArchfitError, match="256 inputs are not whole int4 groups of 96"):
        int4.quantize(matrix(), 96)


@pytest.mark.gpu
def test_a_large_head_takes_little_more_than_its_result():
    values = torch.randn(65536, 5120, dtype=torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    weight = int4.quantize(values, 128)
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= int4.QUANTIZING_BYTES
    )
    last = slice(-8, None)
    assert (weight.dequantize(last) - values[last]).abs().max() <= 0.51 * weight.scales[last].max()
