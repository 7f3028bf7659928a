"""Compiles the native backend with no GPU, and prints a line of JSON for each tactic.

A script, since the tests' own process has Triton's interpreter in place of its compiler.
Its arguments may name targets. With --all it takes every tactic, which is minutes of work.
"""

import json
import re
import sys

import torch

import core
from archfit_nvfp4.native.gemm import build
from core.device import PROFILES
from core.ops import GemmRequest, GemmWeights, Norm
from core.testing.compiling import compile_instead_of_launching
from core.testing.tensors import Rng
from core.tuning.tactics import buckets_up_to

CARDS = {
    "sm_100a": "b200",
    "sm_103a": "b300",
    "sm_120a": "rtx5090",
    "sm_120f": "gb10",
    "sm_121a": "gb10",
}
W4A4 = {"dtype": "bfloat16", "format": "nvfp4", "quantized_inputs": True}
REQUEST = GemmRequest(**W4A4, in_features=5120, out_features=2048, norm=Norm(1e-6), swiglu=True)


def hungriest(tactics, target):
    """Longest pipelines: decode's, which is an sm_12x's hungriest; and once a family, others."""
    ranked = sorted(tactics, key=lambda t: (t.stages, t.parts if t.tokens == 32 else -t.parts))
    tiles = sorted({(t.tokens, t.depth): t for t in ranked}.values())
    return {"sm_100a": [*tiles[:2], tiles[-1]], "sm_121a": tiles}.get(target, tiles[:1])


def main(targets, everything):
    weight = Rng(torch.device("cpu")).weight(REQUEST, 2048, 5120)
    weights = GemmWeights(weight, norm=torch.ones(5120))
    x = torch.zeros(1, 5120, dtype=REQUEST.dtype)
    for wanted in targets:
        card = CARDS[wanted]
        device, options = PROFILES[card], {"nvfp4": {"target": wanted}}
        selection = core.select_backends(requests=[REQUEST], device=card, options=options)
        offer = selection.choices[REQUEST].winner
        kernels = compile_instead_of_launching(device)
        specialize = build(REQUEST, weights, device, **offer.options(device))
        candidates = offer.backend.tactics.candidates
        tactics = {t for rows in buckets_up_to(2048) for t in candidates(REQUEST, device, rows)}
        for tactic in sorted(tactics) if everything else hungriest(tactics, wanted):
            op = specialize(tactic)
            compiled = set(kernels)
            op(x)
            launched = {kernel.name: kernel for kernel in kernels}  # the last of each
            gemm = launched["gemm_kernel"]
            binaries = launched["quantize_kernel"].asm["cubin"] + gemm.asm["cubin"]
            found = {
                "wanted": wanted,
                "tactic": tactic,
                "targets": [name.decode() for name in re.findall(rb"-arch (sm_\w+)", binaries)],
                "instructions": sorted(set(re.findall(r"\S*mma\.\S+", gemm.asm["ptx"]))),
                "fenced": "fence.proxy.async" in gemm.asm["ptx"].partition("tcgen05.mma")[0],
                "shared": gemm.metadata.shared,
                "spare": device.shared_memory - gemm.metadata.shared,
                "compiled_by_the_call": len(set(kernels) - compiled),
            }
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv if name in CARDS] or CARDS, "--all" in sys.argv)
