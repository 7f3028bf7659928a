"""Sampled and constrained decode against greedy decode, through `LLM.submit`.

The config gets random weights, and a synthetic byte-level tokenizer of its whole vocabulary. Random
weights give nearly flat logits. For peaked ones, the gain of the final norm is multiplied.

    python -m benchmarks.end_to_end.sampling benchmarks/configs/Qwen3.5-4B
"""

import functools
import math
import random
import statistics
import time
from pathlib import Path
from typing import Any

import core
from benchmarks.common.random_llm import load
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import take_turns

_ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "designer", "manager"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
_QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
_NUCLEUS = {"temperature": 1.0, "top_p": 0.9}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k 20, top-p 0.8": _QWEN,
    "top-k 20, top-p 0.8, presence 1.5": _QWEN | {"presence_penalty": 1.5},
    "top-p 0.9": _NUCLEUS,
    "top-p 0.9, presence 1.5": _NUCLEUS | {"presence_penalty": 1.5},
    "top-k 20, top-p 0.8, JSON schema": _QWEN
    | {"json_schema": {"type": "array", "items": _ITEM, "minItems": 100}},
}
GAINS = {"flat": 1, "peaked": 10}

_UNTIMED = 3
"""The first pieces of a reply, during which the last prompts may still be in the batch."""


def step_seconds(llm: core.LLM, batch: int, tokens: int, keywords: dict[str, Any]) -> float:
    """The mean time between the tokens of the last of `batch` replies, while all of them run."""
    model, ids = llm.selection.model, random.Random(0)
    assert model is not None
    jobs = [
        llm.submit(
            ids.choices(range(model.vocabulary - 1), k=tokens),
            model.max_context,
            seed=seed,
            ignore_eos=True,
            **keywords,
        )
        for seed in range(batch)
    ]
    times = [time.perf_counter() for _ in zip(range(_UNTIMED + tokens), jobs[-1], strict=False)]
    running = llm.stats()["running"]
    for job in jobs:
        job.cancel()
    if running != batch or any(job.result().finish_reason != "cancelled" for job in jobs):
        raise core.ArchfitError(f"only {running} of {batch} sequences were decoded to the end")
    return (times[-1] - times[_UNTIMED]) / (tokens - 1)


def main(config: Path, batches: list[int], tokens: int, rounds: int) -> None:
    for kind, gain in GAINS.items():
        with load(config, gain, max_batch=max(batches)) as llm:
            (sample,) = llm.generate(
                [1, 2, 3], 64, temperature=1.0, seed=0, logprobs=1, ignore_eos=True
            )
            top = statistics.median(max(each.values()) for each in sample.logprobs or ())
            print(f"{llm.selection.device}, {kind} logits: the likeliest has {math.exp(top):.2%}")
            for batch in batches:
                _report(llm, batch, tokens, rounds)


def _report(llm: core.LLM, batch: int, tokens: int, rounds: int) -> None:
    runs = [functools.partial(step_seconds, llm, batch, tokens, each) for each in CASES.values()]
    seconds = list(map(statistics.median, take_turns(runs, rounds)))
    for name, each in zip(CASES, seconds, strict=True):
        print(f"  batch {batch}, {name}: {each * 1e3:.3f} ms, {seconds[0] / each:.1%} of greedy")


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and then timed")
    parser.add_argument("--rounds", type=int, default=3)
    run_script(main, parser)
