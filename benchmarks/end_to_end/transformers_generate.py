"""Time transformers' `generate` at batch 1 with and without `apply`, on random weights.

python -m benchmarks.end_to_end.transformers_generate CONFIG [--rounds N] [--compiled]
"""

import copy
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common.peers import import_peer
from benchmarks.common.script import new_parser, run_on_gpu
from benchmarks.common.timing import (
    medians,
    time_calls,
)
from core import ArchfitError, Device
from core.integrations import transformers as hf

INPUT_TOKENS, OUTPUT_TOKENS = 1024, 128
TOLERANCE = 0.1
"""Of the relative L2 distance between two models in bfloat16. Unrelated logits are 1.4 apart."""


def main(device: Device, folder: Path, rounds: int, compiled: bool) -> None:
    torch.manual_seed(0)
    # cuDNN makes a plan for every new context length, which halves the speed of either side.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = transformers.AutoConfig.from_pretrained(folder)
    with device.torch_device:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, INPUT_TOKENS))
    ours = copy.deepcopy(stock)
    print(hf.apply(ours))
    print(device, torch.__version__, transformers.__version__, "compiled" if compiled else "eager")

    if "linear_attention" in getattr(config, "layer_types", ()):
        fla = import_peer("fla", "fla-core")
        if not calls_into(fla, stock, prompt):
            raise ArchfitError("transformers does not use fla-core")
    distance = distance_between(ours, stock, prompt)
    print(f"the logits of a prefill and its decode steps are {distance:.3f} apart")
    if not distance < TOLERANCE:
        raise ArchfitError("the logits with `apply` are too far from those without it")

    cache = "static" if compiled else None  # transformers compiles a step that has a static cache.
    bursts = [[functools.partial(generate, model, prompt, cache)] for model in (ours, stock)]
    samples = time_calls(bursts, device, "eager", rounds=rounds, warm_up=1)
    speeds = [[OUTPUT_TOKENS / seconds for seconds in times] for times in samples]
    ours_median, stock_median = medians(speeds)
    for name, own in zip(("with apply", "without"), speeds, strict=True):
        print(f"{name}: {statistics.median(own):.1f} tokens/s ({min(own):.1f} to {max(own):.1f})")
    print(f"{ours_median / stock_median:.2f}x")


def generate(model: Any, prompt: torch.Tensor, cache: str | None) -> None:
    lengths = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    tokens = model.generate(prompt, do_sample=False, cache_implementation=cache, **lengths).tolist()
    assert len(tokens[0]) == INPUT_TOKENS + OUTPUT_TOKENS


@torch.no_grad()
def distance_between(ours: Any, stock: Any, prompt: torch.Tensor) -> float:
    """The worst step's. Both are fed the same tokens."""

    def steps(model: Any) -> torch.Tensor:
        cache = transformers.DynamicCache(config=model.config)
        inputs = [prompt, *prompt[:, :16].split(1, dim=1)]
        logits = [model(ids, past_key_values=cache, logits_to_keep=1).logits for ids in inputs]
        return torch.cat(logits).float().flatten(1)

    found, expected = steps(ours), steps(stock)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def calls_into(package: Any, model: Any, prompt: torch.Tensor) -> bool:
    files: set[str] = set()
    model.generate(prompt, max_new_tokens=2)  # which compiles and tunes, too slowly to be watched
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        model.generate(prompt, max_new_tokens=2)
    finally:
        sys.setprofile(None)
    return any(Path(file).is_relative_to(package.__path__[0]) for file in files)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="config")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="use a static cache")
    run_on_gpu(main, parser)
