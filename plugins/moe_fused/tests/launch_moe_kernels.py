"""Takes every path in every format, on ragged shapes: a script for compute-sanitizer to watch."""

import sys

import torch
from moe_rig import RAGGED, RAGGED_BLOCKS, Block, Layer


def linear_without_cublas(x, weight, bias):
    products = (x[:, None].float() * weight).sum(2)
    return (products if bias is None else products + bias).to(x.dtype)


if __name__ == "__main__":
    # A block's router takes cuBLAS for many rows. Racecheck reports races within its kernels, and
    # initcheck misses their stores.
    if sys.argv[1] != "memcheck":
        torch.nn.functional.linear = linear_without_cublas
    for request in RAGGED:
        layer = Layer(request)
        for rows in layer.paths:
            x, ids, shares = layer.inputs(rows)
            ids[0, 0], ids[1:, -1] = -1, 0  # a stray, and an expert with several groups
            waves = [torch.where(ids % 2 == half, ids, -1) for half in (0, 1)]
            out = layer.moe.run_in_waves(layer.moe.banks, x, ids, shares, waves)
            assert out.cpu().isfinite().all()
    for request in RAGGED_BLOCKS:
        block = Block(request)
        for rows in block.paths:
            assert block.run(*block.inputs(rows)).cpu().isfinite().all()
