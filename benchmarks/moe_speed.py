"""The experts of Qwen3-30B-A3B in every format, and freetoken's in bfloat16. Install that first.

python -m benchmarks.moe_speed

Routing is uniform and given, so the router is not timed. All must be right before they are timed.
A time is that of one call in a replayed CUDA graph, whose calls differ in their routes and rotate
over two copies of the weights.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import attrs
import torch
from torch import Tensor

import core
from benchmarks.timing import seconds_per_call
from core.device import resolve_device
from core.ops import MoeRequest, MoeWeights
from core.ops.moe import reference_moe
from core.testing.tensors import Draw, widen

REQUEST = MoeRequest(
    dtype="bfloat16", hidden=2048, intermediate=768, experts=128, top_k=8, max_rows=4096
)
FORMATS: dict[str, dict[str, Any]] = {
    "dense": {},
    "fp8": {},
    "int4": {"group_size": 128, "zero_points": True},
    "nvfp4": {},
}
CALLS = {1: 32, 16: 8, 256: 4, 4096: 2}
"""In a graph, by the number of tokens."""

# The best that were found for it. It ships none for this shape.
_SETTINGS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
)
_FREETOKEN = {
    1: (16, 64, 128, 1, 4, 4),
    16: (16, 64, 128, 1, 4, 4),
    256: (32, 128, 128, 1, 4, 3),
    4096: (128, 256, 64, 1, 8, 4),
}

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x, ids, shares) -> the result. It may overwrite x."""


def archfit(request: MoeRequest, weights: MoeWeights[Any]) -> list[Experts]:
    selection = core.select_backends(requests=[request], force={"moe": "moe_fused"})
    layers = [selection.build(request, weights) for _ in range(2)]
    return [functools.partial(moe.run, moe.banks) for moe in layers]


def freetoken(weights: MoeWeights[Any], tokens: int) -> Iterator[list[Experts]]:
    """Its general kernel, and for few tokens its decode kernel too."""
    from freetoken.moe import fused

    def on(run: Any, gate_up: Tensor, down: Tensor) -> Experts:
        return lambda x, ids, shares: run(x, gate_up, down, shares, ids)

    banks = weights.gate_up.values, weights.down.values
    copies = [banks, (banks[0].clone(), banks[1].clone())]
    settings = dict(zip(_SETTINGS, _FREETOKEN[tokens], strict=True))
    with mock.patch.object(fused, "try_get_optimal_moe_config", return_value=settings):
        yield [on(fused.fused_experts_impl, *copy) for copy in copies]
    if tokens <= 16:
        yield [on(fused.fused_experts_decode_impl, *copy) for copy in copies]


def measure(layers: list[Experts], request: MoeRequest, weights: Any, tokens: int) -> float:
    """Microseconds. The inputs depend on the number of tokens alone."""
    torch.manual_seed(tokens)
    reference = reference_moe(widen(request), weights)
    x = torch.randn(CALLS[tokens], tokens, request.hidden, dtype=request.dtype, device="cuda")
    logits = torch.randn(len(x), tokens, request.experts, device="cuda")
    routes = [[part.contiguous() for part in reference.route(own)] for own in logits]
    expected = reference.run(reference.banks, x[0].float(), *routes[0])
    for layer in layers:
        assert (layer(x[0].clone(), *routes[0]) - expected).norm() < 1.5e-2 * expected.norm()

    inputs = x.clone()
    burst = [
        functools.partial(layers[nth % len(layers)], inputs[nth], *own)
        for nth, own in enumerate(routes)
    ]
    [seconds] = seconds_per_call([burst], resolve_device("cuda")[0], lambda: inputs.copy_(x))
    return 1e6 * seconds


def main() -> None:
    def show(name: str, figures: list[float], digits: int = 1) -> None:
        print(f"{name:20}", *(f"{figure:8.{digits}f}" for figure in figures), flush=True)

    print(f"microseconds on {torch.cuda.get_device_name()}")
    show("tokens", list(CALLS), digits=0)
    draw, dense = Draw(torch.device("cuda", 0)), list[float]()
    for format, details in FORMATS.items():
        request = attrs.evolve(REQUEST, format=format, **details)
        weights = draw.experts(request)
        layers = archfit(request, weights)
        show(format, ours := [measure(layers, request, weights, tokens) for tokens in CALLS])
        if format == "dense":
            dense = ours
            other = [
                min(measure(f, request, weights, n) for f in freetoken(weights, n)) for n in CALLS
            ]
            show("freetoken", other)
            show("  its time over ours", [a / b for a, b in zip(other, ours, strict=True)], 2)
        else:
            show("  dense over this", [a / b for a, b in zip(dense, ours, strict=True)], 2)


if __name__ == "__main__":
    main()
