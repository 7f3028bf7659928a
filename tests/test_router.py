"""The routing kernel that the MoE backends share."""

import pytest
import torch

from core.cuda.router import Router
from core.ops import MoeRequest
from core.ops.moe import reference_moe
from core.testing.tensors import Rng
from support.rig import WHERE, here, randn

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        ("dtype", "experts", "top_k", "routing"),
        [
            ("bfloat16", 256, 8, {}),
            ("float16", 33, 33, {"expert_scales": True}),
            ("bfloat16", 1025, 32, {"renormalize": False}),
            ("bfloat16", 8192, 65, {}),
            ("bfloat16", 512, 22, {"sigmoid_routing": True}),
            ("float16", 70, 40, {"sigmoid_routing": True, "renormalize": False}),
        ],
    ),
]


@pytest.fixture
def request_(dtype, experts, top_k, routing):
    return MoeRequest(
        dtype=dtype, hidden=8, intermediate=8, experts=experts, top_k=top_k, **routing
    )


@pytest.fixture
def weights(request_):
    found = Rng(torch.device(WHERE)).experts(request_)
    if request_.sigmoid_routing:  # Experts with equal logits then tie in turns.
        found.selection_bias.mul_(8).round_().div_(8)
    return found


def test_ties_zeros_and_impossible_experts_rank_as_in_the_reference(request_, weights):
    logits = randn(6, request_.experts, dtype=request_.dtype, scale=2).round()
    logits[0] *= 0  # zeros of both signs
    logits[1] = -logits[1].abs() - 1
    logits[2, :-1] = -torch.inf
    logits[3] = torch.finfo(request_.dtype).min
    ids, shares = Router(request_, here(), weights)(logits)
    expected_ids, expected_shares = reference_moe(request_, weights).route(logits)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(shares, expected_shares, rtol=1e-5, atol=0)


def test_logits_without_a_softmax_still_give_distinct_experts(request_, weights):
    route = Router(request_, here(), weights)
    logits = randn(8, request_.experts, dtype=request_.dtype)
    clean = route(logits)
    logits[0], logits[1], logits[2] = torch.inf, -torch.inf, torch.nan
    logits[3, -1], logits[4, ::3] = torch.inf, torch.nan
    bits = logits.view(torch.int16)
    bits[5], bits[6, ::2] = -1, -1  # the NaN that sorts below every other value
    ids, shares = route(logits)
    for row in ids.tolist():
        assert len(set(row) & set(range(request_.experts))) == request_.top_k
    assert torch.equal(ids[7], clean[0][7])
    assert torch.equal(shares[7], clean[1][7])
