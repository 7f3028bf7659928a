"""The oracle follows the contract, and its bounds can fail."""

import pytest
import torch
import torch.nn.functional as F

from core.ops import Int4Weight
from support.qpn import weights_of

from . import qpn_oracle as oracle
from .qpn_rig import dense, mixture


def test_a_code_equal_to_its_zero_point_is_not_zero():
    weight = Int4Weight(
        codes=torch.tensor([[0x07]], dtype=torch.uint8),
        scales=torch.tensor([[0x211F]], dtype=torch.int16).view(torch.float16),
        zeros=torch.tensor([[7]], dtype=torch.uint8),
    )
    (at_zero_point, bias), usual = oracle.decoded(weight)[0], weight.dequantize()[0, 0]
    assert (at_zero_point, usual) == (2**-17, 0)
    assert bias.view(torch.uint16).item() == 0xAC7B


@pytest.mark.parametrize(
    ("inputs", "mistake"),
    [(2560, "a lost step"), (2560, "a wrong zero point"), (64, "sums in float16"), (64, "NaN")],
)
def test_the_bound_on_a_product_catches(inputs, mistake):
    weight, x = weights_of(dense(inputs, 64, 32), "cpu").weight, torch.randn(8, inputs).half()
    estimate, matrix = oracle.product(x, weight), oracle.decoded(weight).float().T
    estimate.require(found := (x.float() @ matrix).half())
    match mistake:
        case "a lost step":
            found = (x[:, 32:].float() @ matrix[32:]).half()
        case "a wrong zero point":
            weight.zeros[63, -1] ^= 8
            found = (x.float() @ oracle.decoded(weight).float().T).half()
        case "sums in float16":
            found = sum((x[:, k, None] * matrix[k]).half() for k in range(inputs))
        case "NaN":
            found[0, 0] = torch.nan
    with pytest.raises(AssertionError, match="times the bound"):
        estimate.require(found)


def test_subnormal_results_need_the_floor(monkeypatch):
    weight, x = weights_of(dense(64, 64, 32), "cpu").weight, (torch.randn(8, 64) * 1e-6).half()
    found = (x.float() @ oracle.decoded(weight).float().T).half()
    oracle.product(x, weight).require(found)
    monkeypatch.setattr(oracle, "FLOOR", 0)
    with pytest.raises(AssertionError, match="times the bound"):
        oracle.product(x, weight).require(found)


def test_the_bounds_on_the_stages_catch_swapped_halves_and_shares():
    weights = weights_of(mixture(2560, 160, 32, experts=2, top_k=2), "cpu")
    x, ids, shares = torch.randn(1, 2560).half(), torch.tensor([[0, 1]]), torch.tensor([[0.6, 0.4]])
    gate_up, down = (oracle.decoded(bank).float() for bank in (weights.gate_up, weights.down))
    gate, up = (gate_up @ x[0].float()).half()[None].chunk(2, -1)
    intermediate = F.silu(gate) * up
    outputs = (down @ intermediate[0, :, :, None].float()).half().float()[..., 0]
    out = (shares @ outputs).half()
    oracle.require_stages(weights, x, ids, shares, out, intermediate)
    with pytest.raises(AssertionError, match="times the bound"):
        oracle.first_stage(weights.gate_up, x, ids).require(F.silu(up) * gate)
    with pytest.raises(AssertionError, match="times the bound"):
        oracle.second_stage(weights.down, intermediate, ids, shares.flip(1)).require(out)
