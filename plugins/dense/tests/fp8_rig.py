"""Requests and tactics to test the FP8 kernels on."""

import torch

from archfit_dense.w8a8.tactic import Tactic
from core.ops import GemmRequest, Norm

E4M3, NORM = torch.float8_e4m3fn, Norm(1e-5, 1.0)
DTYPES = [torch.bfloat16, torch.float16]

STATIC = {"format": "fp8", "quantized_inputs": True}
BY_TOKEN = {"format": "fp8", "dynamic_inputs": True}
BY_BLOCK = {"format": "fp8_block", "group_size": 128, "dynamic_inputs": True}


def fp8(inputs, outputs, weights=STATIC, dtype=torch.bfloat16, **more):
    return GemmRequest(dtype=dtype, in_features=inputs, out_features=outputs, **weights | more)


RAGGED = [
    fp8(2600, 1078, BY_BLOCK, norm=NORM, swiglu=True, bias=True),
    fp8(10_944, 328, STATIC, torch.float16, residual=True, alpha=0.22),
    fp8(77, 77, BY_TOKEN, norm=Norm(2.0), bias=True, residual=True),  # an eps that matters
]

PORTABLE = {
    Tactic("mma", 8, 8, strips=1, teams=4, lone=True): 1,
    Tactic("mma", 32, 3): 35,
    Tactic("triton", 128, 3): 131,
}
ON_HOPPER = {
    Tactic("wgmma", 8, 4, teams=2, split=3, lone=True): 1,
    Tactic("wgmma", 16, 4, split=2, resident=2): 19,
    Tactic("wgmma", 64, 3): 70,
    Tactic("wgmma", 96, 4, teams=2): 100,
    Tactic("wgmma", 112, 4, strips=8, paired=True): 230,
}
"""A W8A8 tactic of each kind, with rows that leave its last block of tokens ragged."""
