"""Weight-only NVFP4 against humming-kernels and freetoken, which have to be installed.

pytest benchmarks/nvfp4_speed.py

All get the same weights and inputs, and must be right before they are timed. A time is that of one
call in a replayed CUDA graph, whose calls rotate over 400 MB of weights.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor

import core
from core.ops import GemmRequest, GemmWeights, Nvfp4Weight

SHAPES = [(4096, 4096), (18432, 2560), (2560, 9216), (28672, 4096)]
ROWS = [1, 16, 64, 2048]
ROTATED_BYTES, REPLAYS = 400e6, 21

Shape = tuple[int, int]
Linear = Callable[[Tensor], Tensor]


def request_for(shape: Shape) -> GemmRequest:
    return GemmRequest(
        dtype="bfloat16", format="nvfp4", out_features=shape[0], in_features=shape[1]
    )


def archfit(shape: Shape, weight: Nvfp4Weight) -> Callable[[], Linear]:
    request = request_for(shape)
    selection = core.select_backends(requests=[request], force={"gemm": "nvfp4.weight_only"})
    return lambda: selection.build(request, GemmWeights(weight))


def humming(shape: Shape, weight: Nvfp4Weight) -> Callable[[], Linear]:
    from humming.layer import HummingLayer

    def build() -> Linear:
        config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        layer = HummingLayer(
            shape_n=shape[0], shape_k=shape[1], weight_config=config, torch_dtype=torch.bfloat16
        ).cuda()
        stored = {"weight": weight.codes, "weight_scale": weight.block_scales}
        layer.load_from_tensors(stored | {"weight_scale_2": weight.scales[:1]})
        layer.transform()
        return functools.partial(layer)

    return build


def freetoken(shape: Shape, weight: Nvfp4Weight) -> Callable[[], Linear]:
    from freetoken.kernel.triton import nvfp4_linear

    def build() -> Linear:
        resident = nvfp4_linear.nvfp4_transpose_resident(weight.codes, weight.block_scales)
        return lambda x: nvfp4_linear.nvfp4_dense_linear_t(x, *resident, weight.scales)

    return build


PEERS = (humming, freetoken)


@functools.lru_cache(maxsize=1)
def weight_for(shape: Shape) -> Nvfp4Weight:
    fields = request_for(shape).fields(*shape)
    tensors = {name: field.random(torch.device("cuda")) for name, field in fields.items()}
    tensors["scales"][1:] = tensors["scales"][0]  # humming takes one
    return Nvfp4Weight(**tensors)


@functools.lru_cache(maxsize=1 + len(PEERS))
def copies(contender: Any, shape: Shape) -> list[Linear]:
    build = contender(shape, weight_for(shape))
    return [build() for _ in range(int(ROTATED_BYTES / (shape[0] * shape[1] * 9 / 16)) + 1)]


class GpuClock:
    """A timer for pytest-benchmark, which only a replay moves on: by the GPU's time for a call."""

    seconds = 0.0

    @classmethod
    def now(cls) -> float:
        return cls.seconds

    @classmethod
    def replay(cls, graph: torch.cuda.CUDAGraph, calls: int) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(200_000)  # while the host queues the graph
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1e3
        cls.seconds += seconds / calls
        time.sleep(seconds)  # so that nobody inherits a card at its power limit


@pytest.fixture(scope="module")
def medians(request: pytest.FixtureRequest) -> Iterator[dict[tuple[Any, Shape, int], float]]:
    """Prints the comparison once all have run."""
    found: dict[tuple[Any, Shape, int], float] = {}
    yield found
    lines = ["", f"microseconds on {torch.cuda.get_device_name()}: archfit, humming, freetoken"]
    for rows in ROWS:
        table = {s: [found.get((c, s, rows)) for c in (archfit, *PEERS)] for s in SHAPES}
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
@pytest.mark.parametrize("contender", [archfit, *PEERS])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_speed(benchmark: Any, medians: Any, shape: Shape, rows: int, contender: Any) -> None:
    linears = copies(contender, shape)
    x = torch.randn(rows, shape[1], dtype=torch.bfloat16, device="cuda")
    expected = x.float() @ weight_for(shape).dequantize().T
    for linear in linears:
        assert (linear(x) - expected).norm() < 1e-2 * expected.norm()

    calls = linears * (-(-32 // len(linears)) if rows <= 64 else 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for linear in calls:
            linear(x)
    benchmark.group = f"N, K = {shape}, M = {rows}"
    benchmark.pedantic(GpuClock.replay, (graph, len(calls)), rounds=REPLAYS, warmup_rounds=2)
    medians[contender, shape, rows] = benchmark.stats["median"]
