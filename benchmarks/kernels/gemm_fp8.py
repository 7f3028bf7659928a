"""Microseconds for the FP8 GEMMs and the 16-bit one, in a CUDA graph over weights beyond the L2.

python -m benchmarks.kernels.gemm_fp8 [--rows M ...]
"""

import functools
from collections.abc import Sequence

import torch

import core
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    medians,
    time_calls,
)
from core.ops import GemmRequest, GemmWeights, Norm
from core.testing.tensors import Rng

Layer = tuple[int, int, Norm | None]
"""Outputs, inputs, and the norm that comes first."""

LAYERS: list[Layer] = [(12288, 2048, Norm(1e-6)), (2048, 4096, None), (5120, 17408, None)]
ROWS = (1, 16, 32, 64, 2048)
BACKENDS = ("dense.fused", "dense.fp8_weight_only", "dense.fp8_w8a8")
ROTATED_WEIGHTS = 2**28
"""How many weights a graph's calls go through, which is 256 MiB in FP8."""


def measure(device: core.Device, backend: str, layer: Layer, rows: Sequence[int]) -> list[float]:
    outputs, inputs, norm = layer
    is_fp8 = "fp8" in backend
    request = GemmRequest(
        dtype=torch.bfloat16, in_features=inputs, out_features=outputs, norm=norm,
        format="fp8" if is_fp8 else "dense", quantized_inputs=is_fp8,
    )  # fmt: skip
    selection = core.select_backends(requests=[request], device=device, force=backend)
    rng = Rng(device.torch_device)
    gain = rng.normal(inputs, dtype=request.dtype) if norm else None
    gemms = [
        selection.build(request, GemmWeights(rng.weight(request, outputs, inputs), gain))
        for _ in range(ROTATED_WEIGHTS // (outputs * inputs))
    ]
    activations = [rng.normal(count, inputs, dtype=request.dtype) for count in rows]
    bursts = [[functools.partial(gemm, x) for gemm in gemms] for x in activations]
    return medians(time_calls(bursts, device, "sustained", rounds=1))


def main(device: core.Device, rows: Sequence[int]) -> None:
    print(f"{'rows':>40}", *(f"{count:8}" for count in rows))
    for layer in LAYERS:
        for backend in BACKENDS:
            cells = (f"{1e6 * seconds:8.1f}" for seconds in measure(device, backend, layer, rows))
            print(f"{layer[0]:6} x {layer[1]:6} {backend:>24}", *cells, flush=True)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    run_on_gpu(main, parser)
