"""The records of block FP8 and MXFP4, and dynamic rounding."""

import attrs
import pytest
import torch
from safetensors.torch import load_file

import core
from core.formats import Fp8BlockWeight, Fp8Weight, Mxfp4Weight
from core.ops import GemmRequest, GemmWeights, MoeRequest, MoeWeights
from core.testing.tensors import Rng
from support import SHARED, relative_error
from support.rig import WHERE, randn

CPU, E4M3 = torch.device("cpu"), torch.float8_e4m3fn


def gemm(inputs, **weights):
    return GemmRequest(dtype="float32", in_features=inputs, out_features=3, **weights)


@pytest.mark.parametrize("group", [1, 2, 32, 128, 512])
def test_a_ragged_block_has_the_size_that_the_request_says(group):
    for inputs in (1, 31, 127, 129, 192, 256, 257, 640):
        weight = Rng(CPU).weight(gemm(inputs, format="fp8_block", group_size=group), 3, inputs)
        expected = weight.values.float() * weight.scales[:, torch.arange(inputs) // group]
        assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"format": "fp8_block", "group_size": 96}, "a power of two, not 96"),
        ({"format": "fp8", "quantized_inputs": True, "dynamic_inputs": True}, "exclude each other"),
        ({"format": "int4", "dynamic_inputs": True}, "dynamic_inputs is not for int4"),
        ({"format": "mxfp4"}, "48 inputs are not whole mxfp4 groups of 32"),
    ],
)
def test_impossible_requests_are_refused(weights, message):
    with pytest.raises(core.ArchfitError, match=message):
        gemm(48, **weights)


def test_dynamic_scales_are_by_token_or_by_block():
    """Beside 448, the steps are 2 between 16 and 32. Alone in its block, 17 is the peak."""
    x = torch.zeros(3, 130)
    x[0, :2], x[0, 129], x[1] = torch.tensor([448, 17.2]), 17, 1e-3
    values = torch.zeros(1, 130).to(E4M3)
    by_token = Fp8Weight(values=values, scales=torch.ones(1)).round_inputs(x)
    by_block = Fp8BlockWeight(values=values, scales=torch.ones(1, 2)).round_inputs(x)
    assert by_token[0, [0, 1, 129]].tolist() == [448, 18, 16]
    assert by_block[0, [0, 1, 129]].tolist() == pytest.approx([448, 18, 17])
    for rounded in (by_token, by_block):
        torch.testing.assert_close(rounded[1:], x[1:], rtol=1e-6, atol=0)


@pytest.mark.parametrize("least", [0, 5, 110, 230])
def test_mxfp4_is_the_same_matrix_as_nvfp4(least):
    """Its scales span 2^17, and a block of zeros has a far larger one."""
    codes = torch.randint(256, (2, 5, 18 * 16), dtype=torch.uint8)
    exponents = (least + torch.rand(2, 5, 18).argsort()).byte()
    codes[0, 0, :16], exponents[0, 0, 0], codes[1, 1] = 0x88, 254, 0
    weight = Mxfp4Weight(codes=codes, exponents=exponents)
    assert torch.equal(weight.as_nvfp4().dequantize(), weight.dequantize())


def test_as_nvfp4_drops_only_blocks_that_are_far_below_their_row():
    codes = torch.full((1, 48), 0x22, dtype=torch.uint8)
    weight = Mxfp4Weight(codes=codes, exponents=torch.tensor([[127, 110, 109]]).byte())
    assert weight.as_nvfp4().dequantize()[0, ::32].tolist() == [1, 2**-17, 0]


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_layer_of_gpt_oss_matches_transformers_weights(on_gpu):
    """As a projection, and as experts with a plain SwiGLU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not (file := SHARED / "checkpoints/gpt_oss-mxfp4/model.safetensors").exists():
        pytest.skip("needs the acceptance data")
    where, dtype = (WHERE, torch.bfloat16) if on_gpu else (CPU, torch.float32)
    stored, ours, theirs = load_file(file), {}, {}
    for name in ("gate_up", "down"):
        prefix = f"model.layers.0.mlp.experts.{name}_proj"
        blocks, scales = stored[f"{prefix}_blocks"], stored[f"{prefix}_scales"]
        ours[name] = Mxfp4Weight(codes=blocks.flatten(2).to(where), exponents=scales.to(where))
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.to(where)
        theirs[name] = core.ops.DenseWeight(values.contiguous())
    experts, hidden, inner = theirs["down"].values.shape
    common = {"dtype": dtype, "format": "mxfp4", "max_rows": 8}
    moe = MoeRequest(hidden=hidden, intermediate=inner, experts=experts, top_k=2, **common)
    projection = GemmRequest(in_features=hidden, out_features=2 * inner, **common)
    selection = core.select_backends(requests=[moe, projection], device=str(where), tuning="off")
    winners = {selection.choices[request].winner.plugin for request in (moe, projection)}
    assert winners == ({"moe_fused", "nvfp4"} if on_gpu else {"reference"})

    x, logits = (randn(8, size, dtype=dtype).to(where) for size in (hidden, experts))
    first = Mxfp4Weight(codes=ours["gate_up"].codes[0], exponents=ours["gate_up"].exponents[0])
    dense = core.ops.moe.reference_moe(attrs.evolve(moe, format="dense"), MoeWeights(**theirs))
    pairs = [
        (selection.build(moe, MoeWeights(**ours))(x, logits), dense(x.float(), logits)),
        (
            selection.build(projection, GemmWeights(first))(x),
            x.float() @ theirs["gate_up"].values[0].T,
        ),
    ]
    for found, expected in pairs:
        assert relative_error(found, expected) < (1e-2 if on_gpu else 1e-5)
