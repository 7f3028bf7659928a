"""vLLM's process. It imports nothing of archfit, which its interpreter may lack.

Its arguments are a checkpoint, the number of drafts, and a file for the logits. It reads the
scripts from standard input once it has loaded.
"""

# mypy: disable-error-code="import-not-found"

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import vllm
from safetensors.torch import save_file
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from vllm.inputs import tokens_input
from vllm.model_executor.models import qwen3_5, qwen3_5_mtp

_CLASSES = (
    qwen3_5.Qwen3_5ForConditionalGeneration,
    qwen3_5.Qwen3_5MoeForConditionalGeneration,
    qwen3_5_mtp.Qwen3_5MTP,
    qwen3_5_mtp.Qwen3_5MoeMTP,
)


def start(checkpoint: str, drafts: int) -> Any:
    """An engine in this process. It uses none of the kernels that take minutes to compile."""
    for each in _CLASSES:  # Otherwise it starts a process for each, to inspect it.
        vllm.ModelRegistry.register_model(each.__name__, each)
    arguments = vllm.EngineArgs(
        model=checkpoint,
        speculative_config={"method": "mtp", "num_speculative_tokens": drafts},
        skip_tokenizer_init=True,
        language_model_only=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        max_num_seqs=2,
        max_num_batched_tokens=256,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.01,
        enforce_eager=True,
        enable_flashinfer_autotune=False,
        gdn_prefill_backend="triton",
        moe_backend="triton",
    )
    return vllm.LLMEngine.from_engine_args(arguments)


def record(engine: Any, steps: list[dict[str, list[int]]]) -> Tensor:
    """Follow one reply's script, and return its draft logits: [steps, drafts, vocabulary]."""
    runner = engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner
    *prompt, first = steps[0]["tokens"]
    rows = 1 + len(steps[0]["drafts"])
    gains = [b["tokens"][len(a["tokens"]) :] for a, b in itertools.pairwise(steps)]
    samples = [[first], *(gain + [0] * (rows - len(gain)) for gain in gains)]
    drafts = [[draft] for step in steps for draft in step["drafts"]]

    params = vllm.SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    engine.add_request("reply", tokens_input(prompt), params)
    with _choosing(runner.get_model(), samples), _choosing(runner.drafter.model, drafts) as logits:
        for step in steps:
            (output,) = engine.step()
            if (tokens := [*prompt, *output.outputs[0].token_ids]) != step["tokens"]:
                raise RuntimeError(f"vLLM left the script: {tokens} is not {step['tokens']}")
    engine.abort_request(["reply"])
    return torch.cat(logits).view(len(steps), rows - 1, -1)


@contextlib.contextmanager
def _choosing(model: Any, choices: Iterable[list[int]]) -> Iterator[list[Tensor]]:
    """Keep the logits of each call, and give vLLM others, whose likeliest tokens are the chosen."""
    compute_logits, chosen, kept = model.compute_logits, iter(choices), []

    def replace(hidden: Tensor) -> Tensor:
        logits: Tensor = compute_logits(hidden)
        kept.append(logits.cpu())
        tokens = torch.tensor(next(chosen), device=logits.device).view(len(logits), 1)
        return torch.zeros_like(logits).scatter_(1, tokens, 1)

    with mock.patch.object(model, "compute_logits", replace):
        yield kept


def main(checkpoint: str, drafts: str, out: str) -> None:
    # Tuning would compile a hundred variants of the recurrence, and speed does not matter here.
    with mock.patch.object(Autotuner, "prune_configs", lambda self, _: self.configs[:1]):
        engine = start(checkpoint, int(drafts))
        logits = torch.stack([record(engine, steps) for steps in json.load(sys.stdin)])
    source = f"vLLM {vllm.__version__} on {torch.cuda.get_device_name()}"
    save_file({"logits": logits}, out, {"source": source})


if __name__ == "__main__":
    main(*sys.argv[1:])
