"""Microseconds for the FP8 GEMMs and the 16-bit one, on the projections of two models.

    python -m benchmarks.kernels.gemm_fp8 [--rows M ...] [--models NAME ...]

Each has its norm, SwiGLU or residual, and runs in a CUDA graph over weights beyond the L2.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import core
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import ROTATED_BYTES, medians, time_calls
from core.cuda.sizes import divide_up
from core.ops import GemmRequest, GemmWeights, Norm
from core.testing.tensors import Rng

Keywords = dict[str, Any]

_NORMED: Keywords = {"norm": Norm(1e-6)}
_GATED, _ADDED = _NORMED | {"swiglu": True}, {"residual": True}
MODELS: dict[str, list[tuple[int, int, Keywords]]] = {
    "Qwen3-8B": [
        (6144, 4096, _NORMED),
        (4096, 4096, _ADDED),
        (24_576, 4096, _GATED),
        (4096, 12_288, _ADDED),
    ],
    "Qwen3.6-27B": [
        (16_384, 5120, _NORMED),
        (14_336, 5120, _NORMED),
        (5120, 6144, _ADDED),
        (34_816, 5120, _GATED),
        (5120, 17_408, _ADDED),
    ],
}
"""Each projection's outputs, inputs and fused steps."""

_BLOCKS: Keywords = {"format": "fp8_block", "group_size": 128}
CONTENDERS: dict[str, tuple[str | None, Keywords]] = {
    "bf16": (None, {}),
    "weight-only": ("dense.fp8_weight_only", {"format": "fp8"}),
    "weight-only, blocks": ("dense.fp8_weight_only", _BLOCKS),
    "W8A8, static": ("dense.fp8_w8a8", {"format": "fp8", "quantized_inputs": True}),
    "W8A8, by token": ("dense.fp8_w8a8", {"format": "fp8", "dynamic_inputs": True}),
    "W8A8, by block": ("dense.fp8_w8a8", _BLOCKS | {"dynamic_inputs": True}),
}
"""The backend, which for 16 bits is the one that selection prefers, and the weights' format."""

ROWS = (1, 16, 64, 256, 2048)
_ROUNDS, _LEAST_CALLS = 7, 8


def copies(
    device: core.Device, backend: str | None, request: GemmRequest
) -> list[Callable[..., Any]]:
    force = {"gemm": backend} if backend else None
    selection = core.select_backends(requests=[request], device=device, force=force)
    rng, shape = Rng(device.torch_device), (request.out_features, request.in_features)
    gain = rng.normal(request.in_features, dtype=request.dtype) if request.norm else None
    count = divide_up(int(ROTATED_BYTES), shape[0] * shape[1])
    weights = (GemmWeights(rng.weight(request, *shape), gain) for _ in range(count))
    gemms = [selection.build(request, each) for each in weights]
    return gemms * divide_up(_LEAST_CALLS, count)


def measure(
    device: core.Device, outputs: int, inputs: int, fused: Keywords, rows: Sequence[int]
) -> list[list[float]]:
    """For each count of rows, the seconds of each contender. They take turns."""
    layer = {"dtype": torch.bfloat16, "out_features": outputs, "in_features": inputs, **fused}
    contenders = [
        copies(device, backend, GemmRequest(max_rows=max(rows), **layer, **weights))
        for backend, weights in CONTENDERS.values()
    ]
    rng, seconds = Rng(device.torch_device), []
    for count in rows:
        x = rng.normal(count, inputs, dtype=torch.bfloat16)
        residual = rng.normal(count, outputs, dtype=torch.bfloat16) if "residual" in fused else None
        bursts = [[functools.partial(gemm, x, residual) for gemm in each] for each in contenders]
        seconds.append(medians(time_calls(bursts, device, rounds=_ROUNDS)))
    return seconds


def main(device: core.Device, rows: Sequence[int], models: Sequence[str]) -> None:
    print("N x K, rows:", " / ".join(CONTENDERS))
    speedups: dict[int, list[list[float]]] = {count: [] for count in rows}
    for outputs, inputs, fused in (layer for model in models for layer in MODELS[model]):
        for count, seconds in zip(rows, measure(device, outputs, inputs, fused, rows), strict=True):
            cells = " / ".join(f"{1e6 * each:.1f}" for each in seconds)
            print(f"{outputs} x {inputs}, {count}: {cells}", flush=True)
            speedups[count].append([seconds[0] / each for each in seconds[1:]])
    for count, by_layer in speedups.items():
        columns = zip(*by_layer, strict=True)
        cells = " / ".join(f"{statistics.geometric_mean(c):.2f} ({min(c):.2f})" for c in columns)
        print(f"speed-up at {count} row(s), in geometric mean (and at least): {cells}")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    run_on_gpu(main, parser)
