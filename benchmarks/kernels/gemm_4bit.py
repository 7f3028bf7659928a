"""The 4-bit weight-only GEMMs against humming-kernels, freetoken and torch's int4pack.

python -m benchmarks.kernels.gemm_4bit [--formats int4] [--shapes NxK] [--rows M] [--no-peers]

All get the same weights and inputs, and must be right before they are timed. A time is that of one
call in a replayed CUDA graph, whose calls rotate over 400 MB of weights.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import core
from benchmarks.common import timing
from benchmarks.common.checks import require_close
from benchmarks.common.peers import OURS, Comparison, import_peer
from benchmarks.common.script import new_parser, run_on_gpu
from core.cuda.sizes import divide_up
from core.formats import nibbles
from core.ops import GemmRequest, GemmWeights, Int4Weight, Nvfp4Weight

SHAPES = [(4096, 4096), (18432, 2560), (2560, 9216), (28672, 4096)]
ROWS = [1, 16, 64, 2048]
TOLERANCE = 1e-2
FORMATS: dict[str, dict[str, Any]] = {"int4": {"group_size": 128, "zero_points": True}, "nvfp4": {}}

Shape = tuple[int, int]
Linear = Callable[[Tensor], Tensor]
Build = Callable[[], Linear]
"""Makes a layer with its own copy of the weights."""


def request_for(format: str, shape: Shape) -> GemmRequest:
    sizes: dict[str, Any] = {"out_features": shape[0], "in_features": shape[1]}
    return GemmRequest(dtype="bfloat16", format=format, **sizes, **FORMATS[format])


def archfit(request: GemmRequest, weight: Any, device: core.Device) -> Build:
    backend = {"int4": "awq_qpn.weight_only", "nvfp4": "nvfp4.weight_only"}[request.format]
    selection = core.select_backends(requests=[request], device=device, force={"gemm": backend})
    return lambda: selection.build(request, GemmWeights(weight))


def humming(request: GemmRequest, weight: Int4Weight | Nvfp4Weight) -> Build:
    layer_type = import_peer("humming.layer", "humming-kernels").HummingLayer
    config: dict[str, Any]
    if isinstance(weight, Int4Weight):
        assert weight.zeros is not None
        config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
        stored = {"qweight": as_autoawq(nibbles(weight.codes)), "qzeros": as_autoawq(weight.zeros)}
        stored["scales"] = weight.scales.T.contiguous()
    else:
        config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        stored = {"weight": weight.codes, "weight_scale": weight.block_scales}
        stored["weight_scale_2"] = weight.scales[:1]

    def build() -> Linear:
        shape = {"shape_n": request.out_features, "shape_k": request.in_features}
        layer = layer_type(**shape, weight_config=config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_tensors(stored)
        layer.transform()
        return functools.partial(layer)

    return build


def int4pack(request: GemmRequest, weight: Int4Weight) -> Build:
    assert weight.zeros is not None
    offsets = (8 - weight.zeros.float()) * weight.scales
    metadata = torch.stack([weight.scales.T, offsets.T.bfloat16()], dim=-1)

    def build() -> Linear:
        packed = torch._convert_weight_to_int4pack(weight.codes << 4 | weight.codes >> 4, 8)
        own = metadata.clone(memory_format=torch.contiguous_format)
        return lambda x: torch._weight_int4pack_mm(x, packed, 128, own)

    return build


def freetoken(request: GemmRequest, weight: Nvfp4Weight) -> Build:
    nvfp4_linear = import_peer("freetoken.kernel.triton.nvfp4_linear", "freetoken")

    def build() -> Linear:
        resident = nvfp4_linear.nvfp4_transpose_resident(weight.codes, weight.block_scales)
        return lambda x: nvfp4_linear.nvfp4_dense_linear_t(x, *resident, weight.scales)

    return build


PEERS: dict[str, dict[str, Callable[[GemmRequest, Any], Build]]] = {
    "int4": {"humming": humming, "int4pack": int4pack},
    "nvfp4": {"humming": humming, "freetoken": freetoken},
}


def as_autoawq(values: Tensor) -> Tensor:
    """[outputs, n] nibbles as words [n, outputs / 8], which hold outputs 0 2 4 6 1 3 5 7."""
    ordered = torch.unflatten(values.T, 1, (-1, 4, 2)).mT.flatten(1)
    return (ordered[:, 0::2] | ordered[:, 1::2] << 4).contiguous().view(torch.int32)


def random_weight(request: GemmRequest, where: torch.device) -> Int4Weight | Nvfp4Weight:
    fields = request.fields(request.out_features, request.in_features)
    tensors = {name: field.random(where) for name, field in fields.items()}
    if request.format == "int4":
        return Int4Weight(**tensors)
    tensors["scales"][1:] = tensors["scales"][0]  # humming takes only one global scale.
    return Nvfp4Weight(**tensors)


def measure(
    device: core.Device, request: GemmRequest, rows: Sequence[int], peers: bool
) -> list[Comparison]:
    """One comparison for each number of rows. The implementations are timed one after another."""
    weight = random_weight(request, device.torch_device)
    builds = {OURS: archfit(request, weight, device)}
    if peers:
        builds |= {name: peer(request, weight) for name, peer in PEERS[request.format].items()}
    copies = int(timing.ROTATED_BYTES / weight.codes.nbytes) + 1
    layers = {name: [build() for _ in range(copies)] for name, build in builds.items()}

    def compare(count: int) -> Comparison:
        x = torch.randn(count, request.in_features, dtype=request.dtype, device=device.torch_device)
        expected = x.float() @ weight.dequantize().T
        # With few rows a call is short, so a graph gets at least 32 of them.
        passes = divide_up(32, copies) if count <= 64 else 1
        microseconds, errors = {}, {}
        for name, linears in layers.items():
            errors[name] = max(require_close(name, f(x), expected, TOLERANCE) for f in linears)
            burst = [functools.partial(linear, x) for linear in linears] * passes
            [seconds] = timing.medians(timing.time_calls([burst], device, warm_up=2))
            microseconds[name] = 1e6 * seconds
        return Comparison(microseconds, errors)

    return [compare(count) for count in rows]


def main(
    device: core.Device,
    formats: Sequence[str],
    shapes: Sequence[Shape],
    rows: Sequence[int],
    peers: bool,
) -> None:
    for format in formats:
        print(f"{format}, microseconds on {device}")
        table = []
        for shape in shapes:
            table.append(measure(device, request_for(format, shape), rows, peers))
            for count, comparison in zip(rows, table[-1], strict=True):
                cells = (f"{name} {time:.1f}" for name, time in comparison.microseconds.items())
                print(f"  N, K = {shape}, M = {count}: {', '.join(cells)}", flush=True)
        if peers:
            for count, *column in zip(rows, *table, strict=True):
                mean = statistics.geometric_mean(comparison.speed_up for comparison in column)
                print(f"  M = {count}: {mean:.2f}x the faster peer, as a geometric mean")


def parse_shape(text: str) -> Shape:
    outputs, inputs = map(int, text.split("x"))
    return outputs, inputs


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--shapes", type=parse_shape, nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time only ours")
    run_on_gpu(main, parser)
