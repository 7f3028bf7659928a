"""Time a masked decode step of attention through transformers' registry: SDPA, and ours.

python -m benchmarks.transformers_attention CONFIG_FOLDER
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks import timing
from core import Device
from core.integrations import transformers as hf
from core.integrations.transformers import attention

CASES = [(1, 256), (1, 1024), (1, 16384), (8, 1024), (8, 4096), (32, 4096)]
"""Sequences, and places in the cache."""

CALLS, ROUNDS = 32, 9


@torch.no_grad()
def main(folder: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    device = hf.apply(model).selection.device
    module = next(each for name, each in model.named_modules() if name.endswith("self_attn"))
    attention.LEAST_PLACES["eager"] = 0
    print(f"{device}, {module.operation.backend}; microseconds, SDPA / ours")
    for sequences, places in CASES:
        sides = _sides(module, config, sequences, places)
        theirs, ours = (side()[0].float() for side in sides)
        assert (ours - theirs).norm() / theirs.norm() < 2e-2
        eager, graphed = _eager(sides), _graphed(sides, device)
        figures = [f"{1e6 * sdpa:.0f} / {1e6 * own:.0f}" for sdpa, own in (eager, graphed)]
        print(f"{sequences} x {places}: eager {figures[0]}, in a CUDA graph {figures[1]}")


def _sides(module: Any, config: Any, sequences: int, places: int) -> list[Callable[[], Any]]:
    """One place of each sequence is masked, which is the least that ours can save."""

    def heads(count: int, length: int) -> torch.Tensor:
        shape = (sequences, count, length, module.head_dim)
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    query = heads(config.num_attention_heads, 1)
    keys, values = (heads(config.num_key_value_heads, places) for _ in range(2))
    mask = (torch.arange(places, device="cuda") > 0).repeat(sequences, 1, 1, 1)
    arguments, registry = (module, query, keys, values, mask), transformers.AttentionInterface()
    return [
        functools.partial(registry[name], *arguments, scaling=module.scaling)
        for name in ("sdpa", "archfit")
    ]


def _eager(sides: list[Callable[[], Any]]) -> list[float]:
    def seconds(side: Callable[[], Any]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            side()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS

    rounds = [[seconds(side) for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _graphed(sides: list[Callable[[], Any]], device: Device) -> list[float]:
    return timing.seconds_per_call([[side] * 4 for side in sides], device)


if __name__ == "__main__":
    main(*sys.argv[1:])
