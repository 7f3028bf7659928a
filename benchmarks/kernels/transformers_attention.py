"""Time a masked decode step of attention through transformers' registry: SDPA, and ours.

python -m benchmarks.kernels.transformers_attention CONFIG
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.common.checks import require_close
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    medians,
    time_calls,
)
from core import Device
from core.integrations import transformers as hf
from core.integrations.transformers import attention

CASES = [(1, 256), (1, 1024), (1, 16384), (8, 1024), (8, 4096), (32, 4096)]
"""Sequences, and places in the cache."""

EAGER_CALLS, EAGER_ROUNDS, GRAPH_CALLS = 32, 9, 4
TOLERANCE = 2e-2


@torch.no_grad()
def main(device: Device, folder: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with device.torch_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    hf.apply(model)
    module = next(each for name, each in model.named_modules() if name.endswith("self_attn"))
    attention.LEAST_PLACES["eager"] = 0
    print(f"{device}, {module.operation.backend}; microseconds, SDPA / ours")
    for sequences, places in CASES:
        calls = _calls(module, config, sequences, places, device.torch_device)
        theirs, ours = (call()[0].float() for call in calls)
        require_close("archfit", ours, theirs, TOLERANCE)
        bursts = [[call] * EAGER_CALLS for call in calls]
        eager = medians(time_calls(bursts, device, "eager", rounds=EAGER_ROUNDS))
        graphed = medians(time_calls([[call] * GRAPH_CALLS for call in calls], device))
        figures = [f"{1e6 * sdpa:.0f} / {1e6 * own:.0f}" for sdpa, own in (eager, graphed)]
        print(f"{sequences} x {places}: eager {figures[0]}, in a CUDA graph {figures[1]}")


def _calls(
    module: Any, config: Any, sequences: int, places: int, where: torch.device
) -> list[Callable[[], Any]]:
    """SDPA's and ours. One place of each sequence is masked, the least that ours can save."""

    def heads(count: int, length: int) -> torch.Tensor:
        shape = (sequences, count, length, module.head_dim)
        return torch.randn(shape, dtype=torch.bfloat16, device=where)

    query = heads(config.num_attention_heads, 1)
    keys, values = (heads(config.num_key_value_heads, places) for _ in range(2))
    mask = (torch.arange(places, device=where) > 0).repeat(sequences, 1, 1, 1)
    arguments, registry = (module, query, keys, values, mask), transformers.AttentionInterface()
    return [
        functools.partial(registry[name], *arguments, scaling=module.scaling)
        for name in ("sdpa", "archfit")
    ]


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", metavar="config")
    run_on_gpu(main, parser)
