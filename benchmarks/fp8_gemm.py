"""Microseconds for the FP8 GEMMs and the 16-bit one, in a CUDA graph over weights beyond the L2."""

import torch
from triton.testing import do_bench_cudagraph

import core
from core.ops import GemmRequest, GemmWeights, Norm
from core.testing.tensors import Draw

LAYERS = [(12288, 2048, Norm(1e-6)), (2048, 4096, None), (5120, 17408, None)]
ROWS = (1, 16, 32, 64, 2048)


def measure(backend: str, outputs: int, inputs: int, norm: Norm | None) -> list[float]:
    is_fp8 = "fp8" in backend
    request = GemmRequest(
        dtype=torch.bfloat16, in_features=inputs, out_features=outputs, norm=norm,
        format="fp8" if is_fp8 else "dense", quantized_inputs=is_fp8,
    )  # fmt: skip
    selection = core.select_backends(requests=[request], force=backend)
    draw = Draw(selection.device.torch_device)
    gain = draw.normal(inputs, dtype=request.dtype) if norm else None
    gemms = [
        selection.build(request, GemmWeights(draw.weight(request, outputs, inputs), gain))
        for _ in range(2**28 // (outputs * inputs))
    ]
    return [
        1e3 * do_bench_cudagraph(lambda x=x: [gemm(x) for gemm in gemms], rep=5) / len(gemms)
        for x in (draw.normal(rows, inputs, dtype=request.dtype) for rows in ROWS)
    ]


if __name__ == "__main__":
    print(f"{'rows':>40}", *(f"{rows:8}" for rows in ROWS))
    for outputs, inputs, norm in LAYERS:
        for backend in ("dense.fused", "dense.fp8_weight_only", "dense.fp8_w8a8"):
            times = measure(backend, outputs, inputs, norm)
            print(f"{outputs:6} x {inputs:6} {backend:>24}", *(f"{time:8.1f}" for time in times))
