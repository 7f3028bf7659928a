"""Launches every kind of kernel on ragged shapes: a script for compute-sanitizer to watch."""

import sys

import torch

import core
from archfit_nvfp4 import weight_only
from core.cuda.weight_only.tactic import CUBLAS, Tactic
from core.device import resolve_device
from core.ops import GemmRequest, Norm
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Draw

LAYERS = [
    {"in_features": 2576, "out_features": 278, "norm": Norm(1e-6), "swiglu": True, "bias": True},
    {"in_features": 48, "out_features": 77, "residual": True},
    {"in_features": 4096, "out_features": 256, "residual": True},
]
ROWS = {
    Tactic("mma", 1, 1, 5, 8, 1, 2, 1, 3): 1,
    Tactic("mma", 2, 2, 1, 4, 2, 1, 2, 3): 3,
    Tactic("mma", 32, 3, 2, 2, 1, 1, 1, 3): 35,
    Tactic("wgmma", 16, 4, 1, 2, 2, 8, 2, 3): 19,
    Tactic("wgmma", 128, 8, 2, 1, 2, 3, 1, 4): 131,
    CUBLAS: 12,
}
OTHERS = {"nvfp4.emulated": "nvfp4", "dense.fp8_w8a8": "fp8", "dense.fp8_weight_only": "fp8"}


def exercise_of(layer, **weights):
    request = GemmRequest(dtype="bfloat16", **layer, **weights)
    return exercise_for(request, Draw(torch.device("cuda", 0)), Reach(rows=256, sequences=1))


def run(op, exercise, rows):
    assert op(*exercise.step(rows)[0].draw()).isfinite().all()


def main(tool):
    device, _ = resolve_device(None)
    for layer in LAYERS:
        exercise = exercise_of(layer, format="nvfp4")
        specialize = weight_only.build(exercise.request, exercise.weights(), device, "sm_90a")
        for tactic, rows in ROWS.items():
            if tactic != CUBLAS or tool == "memcheck":  # the others find fault with cuBLAS itself
                run(specialize(tactic), exercise, rows)
    for backend, format in OTHERS.items():
        exercise = exercise_of(LAYERS[0], format=format, quantized_inputs=True)
        keywords = {"force": {"gemm": backend}, "verify": "never", "tuning": "off"}
        selection = core.select_backends(requests=[exercise.request], **keywords)
        op = selection.build(exercise.request, exercise.weights())
        for rows in (1, 7, 129):
            run(op, exercise, rows)


if __name__ == "__main__":
    main(sys.argv[1])
