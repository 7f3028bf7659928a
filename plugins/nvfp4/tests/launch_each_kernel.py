"""Launches every kind of kernel on ragged shapes: a script for compute-sanitizer to watch."""

import sys

import core
from archfit_nvfp4 import weight_only
from core.ops import GemmRequest, Norm
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from support.rig import WHERE
from support.weight_only import Bench

LAYERS = [
    {"in_features": 2576, "out_features": 278, "norm": Norm(1e-6), "swiglu": True, "bias": True},
    {"in_features": 48, "out_features": 77, "residual": True},
    {"in_features": 4096, "out_features": 256, "residual": True},
]
OTHERS = {"nvfp4.emulated": "nvfp4", "dense.fp8_w8a8": "fp8", "dense.fp8_weight_only": "fp8"}


def main(tool):
    for layer in LAYERS:
        request = GemmRequest(dtype="bfloat16", format="nvfp4", **layer)
        Bench(weight_only.backend()).launch_each_kind(request, tool)
    for backend, format in OTHERS.items():
        request = GemmRequest(dtype="bfloat16", format=format, quantized_inputs=True, **LAYERS[0])
        exercise = exercise_for(request, Rng(WHERE), Reach(rows=256, sequences=1))
        keywords = {"force": {"gemm": backend}, "verify": "never", "tuning": "off"}
        op = core.select_backends(requests=[request], **keywords).build(request, exercise.weights())
        for rows in (1, 7, 129):
            assert op(*exercise.step(rows)[0].make_arguments()).isfinite().all()


if __name__ == "__main__":
    main(sys.argv[1])
