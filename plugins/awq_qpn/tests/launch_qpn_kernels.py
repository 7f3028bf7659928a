"""Launches every QPN kernel on ragged shapes: a script for compute-sanitizer to watch."""

import sys

import torch
from qpn_rig import VARIANTS, dense, each_layout, mixture, routed, weights_of

from archfit_awq_qpn.qpn import moe
from support.rig import here, randn

GEMMS = [dense(704, 77, 64), dense(70, 33, None, zero_points=False)]
MIXTURES = [
    mixture(160, 160, 32, experts=13, top_k=3),
    mixture(70, 38, None, experts=33, top_k=11),
]


def main(tool):
    for request in GEMMS:
        for gemm in each_layout(request, weights_of(request)):
            # The other tools find fault with cuBLAS itself.
            for rows in (1, 11, 65) if tool == "memcheck" else (1, 11):
                assert gemm(randn(rows, request.in_features, dtype=torch.float16)).isfinite().all()
    for request in MIXTURES:
        for variant in VARIANTS:
            built = moe.build(request, weights_of(request), here(), *variant)
            assert all(bank.untyped_storage().nbytes() == bank.nbytes for bank in built.banks)
            for tokens in (1, 5):
                x, ids, shares = routed(request, tokens)
                ids[-1, -1] = request.experts - 1  # whose last tile ends the allocation
                assert built.run(built.banks, x, ids, shares).isfinite().all()
            assert built(x, randn(5, request.experts, dtype=torch.float16)).isfinite().all()


if __name__ == "__main__":
    main(sys.argv[1])
