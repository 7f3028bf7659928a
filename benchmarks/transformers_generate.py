"""Time transformers' `generate` at batch 1 with and without `apply`, on random weights.

python -m benchmarks.transformers_generate CONFIG_FOLDER [ROUNDS] [eager|compiled]
"""

import copy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.suite.contest import peer
from core.integrations import transformers as hf

INPUT_TOKENS, OUTPUT_TOKENS = 1024, 128
BAR = 1.3
TOLERANCE = 0.1
"""Of the relative L2 distance between two models in bfloat16. Unrelated logits are 1.4 apart."""


def main(folder: str, rounds: str = "3", mode: str = "eager") -> int:
    fla = peer("fla", "fla-core")
    torch.manual_seed(0)
    # cuDNN makes a plan for every new context length, which halves the speed of either side.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, INPUT_TOKENS))
    ours = copy.deepcopy(stock)
    print(hf.apply(ours))
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__, mode)

    if "linear_attention" in getattr(config, "layer_types", ()):
        assert calls_into(fla, stock, prompt), "transformers does not use fla-core"
    distance = distance_between(ours, stock, prompt)
    print(f"the logits of a prefill and its decode steps are {distance:.3f} apart")
    assert distance < TOLERANCE

    cache = {"eager": None, "compiled": "static"}[mode]  # which transformers compiles by itself
    times = [
        [seconds(model, prompt, cache) for model in (ours, stock)] for _ in range(1 + int(rounds))
    ]
    speeds = [[OUTPUT_TOKENS / time for time in side] for side in zip(*times[1:], strict=True)]
    for name, side in zip(("with apply", "without"), speeds, strict=True):
        print(
            f"{name}: {statistics.median(side):.1f} tokens/s ({min(side):.1f} to {max(side):.1f})"
        )
    ratio = statistics.median(speeds[0]) / statistics.median(speeds[1])
    print(f"{ratio:.2f}x")
    return int(ratio < BAR)


def seconds(model: Any, prompt: torch.Tensor, cache: str | None) -> float:
    lengths = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    torch.cuda.synchronize()
    start = time.perf_counter()
    tokens = model.generate(prompt, do_sample=False, cache_implementation=cache, **lengths).tolist()
    elapsed = time.perf_counter() - start
    assert len(tokens[0]) == INPUT_TOKENS + OUTPUT_TOKENS
    return elapsed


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
    sys.exit(main(*sys.argv[1:]))
