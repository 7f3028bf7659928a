"""Launches every QPN kernel in every format: a script for compute-sanitizer to watch."""

import sys

import torch

from support.qpn import GEMMS, MIXTURES, each_variant, in_groups_of_every_size, weights_of
from support.rig import randn


def main(tool):
    for request in GEMMS.values():
        for gemm in each_variant(request, weights_of(request)):
            # The other tools find fault with cuBLAS itself.
            for rows in (1, 11, 35, 65) if tool == "memcheck" else (1, 11, 35):
                assert gemm(randn(rows, request.in_features, dtype=torch.float16)).isfinite().all()
    for request in MIXTURES.values():
        for layer in each_variant(request, weights_of(request)):
            assert all(bank.untyped_storage().nbytes() == bank.nbytes for bank in layer.banks)
            x, ids, shares = in_groups_of_every_size(request)
            assert layer.run(layer.banks, x, ids, shares).isfinite().all()
            assert layer.run(layer.banks, x[:1], ids[:1], shares[:1]).isfinite().all()
            assert layer(x[:5], randn(5, request.experts, dtype=torch.float16)).isfinite().all()


if __name__ == "__main__":
    main(sys.argv[1])
