"""What the tuner cannot see or survive is found in verification's child."""

import pytest
import torch

import core
from core import ops
from core.testing.tensors import Rng

SOURCE = """
import os
from typing import NamedTuple

import core
from core.tuning import TacticSet

ARCHFIT_API = 1

class Tactic(NamedTuple):
    name: str

def build(request, weights, device):
    def specialize(tactic):
        def gemm(x, residual=None):
            if tactic.name == "crashes":
                os._exit(7)
            y = x @ weights.weight.values.T * (2 if tactic.name == "wrong" else 1)
            return y if residual is None or tactic.name == "forgets" else y + residual
        return gemm
    return specialize

@core.hookimpl
def gemm_backends():
    tactics = TacticSet(
        version=1, sources=[__file__], compiler="torch", layout="rows",
        candidates=lambda request, device, rows: [Tactic("right")] + [Tactic(FAULT)] * (rows == 4),
    )
    return [core.Backend(
        name="gemm", build=build, priority=1000, targets=["cpu"], capturable=False,
        dtypes=["float32"], fused=True, tactics=tactics,
    )]
"""
REQUEST = ops.GemmRequest(
    dtype="float32", in_features=32, out_features=8, residual=True, max_rows=8
)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("forgets", "with Tactic(name='forgets'), which tuning may choose, its result for 4"),
        ("crashes", "running Tactic(name='crashes')"),
        ("wrong", None),
    ],
)
def test_a_candidate_that_is_not_the_default(plug, cache, fault, reason):
    plug("risky", f"FAULT = {fault!r}\n{SOURCE}")
    selection = core.select_backends(requests=[REQUEST], device="cpu")
    (choice,) = selection.to_dict()["choices"]
    reasons = {loser["backend"]: loser["reasons"][0] for loser in choice["rejected"]}
    assert choice["backend"] == ("reference.torch" if reason else "risky.gemm")
    assert not reason or reason in reasons["risky.gemm"]

    weight = Rng(torch.device("cpu")).weight(REQUEST, 8, 32)
    x, residual = torch.randn(4, 32), torch.randn(4, 8)
    found = selection.build(REQUEST, ops.GemmWeights(weight))(x, residual)
    torch.testing.assert_close(found, x @ weight.values.T + residual)
