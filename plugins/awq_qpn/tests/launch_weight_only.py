"""Launches every kind of tactic on ragged shapes: a script for compute-sanitizer to watch."""

import sys

from archfit_awq_qpn import weight_only
from core.ops import GemmRequest, Norm
from support.weight_only import Bench

LAYERS = [
    {"dtype": "bfloat16", "in_features": 2592, "out_features": 278, "group_size": 32}
    | {"zero_points": True, "swiglu": True, "bias": True},
    {"dtype": "float16", "in_features": 50, "out_features": 77, "norm": Norm(1e-6)}
    | {"residual": True},
]

if __name__ == "__main__":
    for layer in LAYERS:
        request = GemmRequest(format="int4", **layer)
        Bench(weight_only.backend()).launch_each_kind(request, tool=sys.argv[1])
