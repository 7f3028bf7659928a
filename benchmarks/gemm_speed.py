"""The 4-bit weight-only GEMMs against their peers. Install humming-kernels and freetoken first.

pytest benchmarks/gemm_speed.py [-k int4 | -k nvfp4]

All get the same weights and inputs, and must be right before they are timed. A time is that of one
call in a replayed CUDA graph, whose calls rotate over 400 MB of weights.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

import core
from benchmarks.timing import REPLAYS, ROTATED_BYTES, captured
from core.cuda.sizes import divide_up
from core.device import resolve_device
from core.ops import GemmRequest, GemmWeights, Int4Weight, Nvfp4Weight
from core.ops.weights import nibbles
from core.tuning.timing import Stopwatch

SHAPES = [(4096, 4096), (18432, 2560), (2560, 9216), (28672, 4096)]
ROWS = [1, 16, 64, 2048]
FORMATS: dict[str, dict[str, Any]] = {"int4": {"group_size": 128, "zero_points": True}, "nvfp4": {}}

Shape = tuple[int, int]
Linear = Callable[[Tensor], Tensor]


def request_for(format: str, shape: Shape) -> GemmRequest:
    sizes: dict[str, Any] = {"out_features": shape[0], "in_features": shape[1]}
    return GemmRequest(dtype="bfloat16", format=format, **sizes, **FORMATS[format])


def archfit(request: GemmRequest, weight: Any) -> Callable[[], Linear]:
    backend = {"int4": "awq_qpn.weight_only", "nvfp4": "nvfp4.weight_only"}[request.format]
    selection = core.select_backends(requests=[request], force={"gemm": backend})
    return lambda: selection.build(request, GemmWeights(weight))


def humming(request: GemmRequest, weight: Int4Weight | Nvfp4Weight) -> Callable[[], Linear]:
    from humming.layer import HummingLayer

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
        layer = HummingLayer(**shape, weight_config=config, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_tensors(stored)
        layer.transform()
        return functools.partial(layer)

    return build


def int4pack(request: GemmRequest, weight: Int4Weight) -> Callable[[], Linear]:
    assert weight.zeros is not None
    offsets = (8 - weight.zeros.float()) * weight.scales
    metadata = torch.stack([weight.scales.T, offsets.T.bfloat16()], dim=-1)

    def build() -> Linear:
        packed = torch._convert_weight_to_int4pack(weight.codes << 4 | weight.codes >> 4, 8)
        own = metadata.clone(memory_format=torch.contiguous_format)
        return lambda x: torch._weight_int4pack_mm(x, packed, 128, own)

    return build


def freetoken(request: GemmRequest, weight: Nvfp4Weight) -> Callable[[], Linear]:
    from freetoken.kernel.triton import nvfp4_linear

    def build() -> Linear:
        resident = nvfp4_linear.nvfp4_transpose_resident(weight.codes, weight.block_scales)
        return lambda x: nvfp4_linear.nvfp4_dense_linear_t(x, *resident, weight.scales)

    return build


CONTENDERS: dict[str, tuple[Any, ...]] = {
    "int4": (archfit, humming, int4pack),
    "nvfp4": (archfit, humming, freetoken),
}


def as_autoawq(values: Tensor) -> Tensor:
    """[outputs, n] nibbles as words [n, outputs / 8], which hold outputs 0 2 4 6 1 3 5 7."""
    ordered = torch.unflatten(values.T, 1, (-1, 4, 2)).mT.flatten(1)
    return (ordered[:, 0::2] | ordered[:, 1::2] << 4).contiguous().view(torch.int32)


@functools.lru_cache(maxsize=1)
def weight_for(request: GemmRequest) -> Int4Weight | Nvfp4Weight:
    fields = request.fields(request.out_features, request.in_features)
    tensors = {name: field.random(torch.device("cuda")) for name, field in fields.items()}
    if request.format == "int4":
        return Int4Weight(**tensors)
    tensors["scales"][1:] = tensors["scales"][0]  # humming takes one
    return Nvfp4Weight(**tensors)


@functools.lru_cache(maxsize=3)
def copies(contender: Any, request: GemmRequest) -> list[Linear]:
    build = contender(request, weight := weight_for(request))
    return [build() for _ in range(int(ROTATED_BYTES / weight.codes.nbytes) + 1)]


class GpuClock:
    """A timer for pytest-benchmark, which only a replay moves on: by the GPU's time for a call."""

    seconds = 0.0

    @classmethod
    def now(cls) -> float:
        return cls.seconds

    @classmethod
    def advance(cls, stopwatch: Stopwatch) -> None:
        cls.seconds += stopwatch()


@pytest.fixture(scope="module", params=FORMATS)
def format(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def medians(request: pytest.FixtureRequest, format: str) -> Iterator[dict[Any, float]]:
    """By contender, shape and rows. Prints the comparison once all of a format have run."""
    found: dict[Any, float] = {}
    yield found
    names = ", ".join(contender.__name__ for contender in CONTENDERS[format])
    lines = ["", f"{format}, microseconds on {torch.cuda.get_device_name()}: {names}"]
    for rows in ROWS:
        table = {s: [found.get((c, s, rows)) for c in CONTENDERS[format]] for s in SHAPES}
        whole = {s: [t for t in times if t] for s, times in table.items() if all(times)}
        lines += [f"M={rows} {s}: " + ", ".join(f"{t * 1e6:.1f}" for t in whole[s]) for s in whole]
        if len(whole) == len(SHAPES):
            ratio = statistics.geometric_mean(min(peers) / ours for ours, *peers in whole.values())
            lines.append(f"M={rows}: {ratio:.2f} times as fast as the faster peer (geometric mean)")
    capture: Any = request.config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled():
        print("\n".join(lines))


@pytest.mark.gpu
@pytest.mark.benchmark(timer=GpuClock.now)
@pytest.mark.parametrize("nth", range(3), ids=["archfit", "humming", "other_peer"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_speed(
    benchmark: Any, medians: Any, format: str, shape: Shape, rows: int, nth: int
) -> None:
    request, contender = request_for(format, shape), CONTENDERS[format][nth]
    linears = copies(contender, request)
    x = torch.randn(rows, shape[1], dtype=torch.bfloat16, device="cuda")
    expected = x.float() @ weight_for(request).dequantize().T
    for linear in linears:
        assert (linear(x) - expected).norm() < 1e-2 * expected.norm()

    calls = linears * (divide_up(32, len(linears)) if rows <= 64 else 1)
    burst = [functools.partial(linear, x) for linear in calls]
    benchmark.group = f"{format}, N, K = {shape}, M = {rows}"
    with captured([burst], resolve_device("cuda")[0]) as [stopwatch]:
        benchmark.pedantic(GpuClock.advance, (stopwatch,), rounds=REPLAYS, warmup_rounds=2)
    medians[contender, shape, rows] = benchmark.stats["median"]
