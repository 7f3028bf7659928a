"""Long conversations through `LLM`, with random weights and the steps that `archfit serve` takes.

    python -m benchmarks.end_to_end.long_context benchmarks/configs/Qwen3.5-4B --only second_turn

second_turn: the first token of a long prompt, and then that of the conversation's next turn.
no_hits: serving throughput with the prefix cache and without it, when no prompts share a token.
pause: how long a long prefill holds up a running decode, and how the decode slows the prefill.
fp8_kv: decode of several long sequences, with an FP8 KV cache and without.

The measures share their LLMs, of which there are up to three, each within `--memory`.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

import core
from benchmarks.common import random_llm
from benchmarks.common.prompts import Prompts
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import medians, take_turns, wall_clock

_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "prefix cache": {"prefix_cache": True},
    "FP8 KV": {"kv_dtype": "fp8"},
}


@attrs.frozen
class Sizes:
    long_prompt: int = 32_768
    room: int = 2048
    """The context beyond the long prompt, in which early sequences decode while others prefill."""

    turn: int = 100
    short_prompt: int = 1024
    reply: int = 128
    requests: int = 128
    clients: int = 32
    long_sequences: int = 8
    steps: int = 64
    """The decode steps of one round."""


class Bench:
    """What the measures share. An LLM is loaded when it is first asked for."""

    def __init__(self, config: Path, sizes: Sizes, rounds: int, memory: str) -> None:
        self.sizes, self.rounds = sizes, rounds
        self.prompts = Prompts(random_llm.describe(config).vocabulary)
        self._loaded: dict[str, core.LLM] = {}
        self._load = functools.partial(
            random_llm.load,
            config,
            has_tokenizer=False,
            max_context=sizes.long_prompt + sizes.room,
            max_batch=sizes.clients,
            max_step_tokens="auto",
            memory_limit=memory,
        )

    def llm(self, variant: str) -> core.LLM:
        if variant not in self._loaded:
            with wall_clock() as elapsed:
                llm = self._loaded[variant] = self._load(**_VARIANTS[variant])
            limits = ", ".join(f"{key} {value}" for key, value in random_llm.limits(llm).items())
            card = llm.selection.device.name
            print(f"[{variant}, loaded on {card} in {elapsed.seconds:.0f} s] {limits}", flush=True)
        return self._loaded[variant]

    def close(self) -> None:
        for llm in self._loaded.values():
            llm.close()


def second_turn(bench: Bench) -> str:
    llm, sizes = bench.llm("prefix cache"), bench.sizes
    cold, warm = [], []
    for _ in range(1 + bench.rounds):  # The first round warms up.
        prompt = bench.prompts.one(sizes.long_prompt)
        seconds, first = _first_token(llm, prompt, sizes.reply)
        _require_no_hits([first])
        cold.append(seconds)
        seconds, second = _first_token(
            llm, prompt + first.token_ids + bench.prompts.one(sizes.turn)
        )
        warm.append(seconds)
    before, after = medians([cold[1:], warm[1:]])
    return (
        f"first token after {before * 1e3:.1f} ms cold and {after * 1e3:.1f} ms in the next turn, "
        f"{before / after:.1f} times sooner, "
        f"with {second.cached_tokens:,} of {second.prompt_tokens:,} tokens cached"
    )


def no_hits(bench: Bench) -> str:
    sizes = bench.sizes

    def throughput(llm: core.LLM, requests: int) -> float:
        prompts = bench.prompts.many(requests, sizes.short_prompt)
        with wall_clock() as elapsed:
            completions = random_llm.serve(llm, prompts, sizes.reply, sizes.clients)
        _require_no_hits(completions)
        return sum(len(each.token_ids) for each in completions) / elapsed.seconds

    llms = [bench.llm("plain"), bench.llm("prefix cache")]
    for llm in llms:
        throughput(llm, sizes.clients)  # This warms up.
    runs = [functools.partial(throughput, llm, sizes.requests) for llm in llms]
    rates = take_turns(runs, bench.rounds)
    off, on = medians(rates)
    rounds = ", ".join(
        f"{without:,.0f} / {within:,.0f}" for without, within in zip(*rates, strict=True)
    )
    return (
        f"{off:,.0f} tokens/s without the cache and {on:,.0f} with it, "
        f"a cost of {1 - on / off:.2%} (rounds: {rounds})"
    )


def pause(bench: Bench) -> str:
    llm, sizes = bench.llm("plain"), bench.sizes
    usual: list[float] = []
    during: list[float] = []

    def alone() -> float:
        return _first_token(llm, bench.prompts.one(sizes.long_prompt))[0]

    def beside_a_decode() -> float:
        prompt = bench.prompts.one(sizes.long_prompt)
        with _decoding(llm, bench.prompts.many(1, sizes.short_prompt)) as gaps:
            usual.extend(itertools.islice(gaps, sizes.steps))
            with ThreadPoolExecutor(1) as client:
                prefill = client.submit(_first_token, llm, prompt)
                while not prefill.done():
                    during.append(next(gaps))
            during.append(next(gaps))  # The prompt's last step may not have been counted yet.
        return prefill.result()[0]

    alone()  # This warms up.
    lone, beside = medians(take_turns([alone, beside_a_decode], bench.rounds))
    return (
        f"the longest is {max(during) * 1e3:.1f} ms, where a token usually takes "
        f"{statistics.median(usual) * 1e3:.2f} ms; the prefill takes {lone * 1e3:.0f} ms alone "
        f"and {beside * 1e3:.0f} ms beside the decode"
    )


def fp8_kv(bench: Bench) -> str:
    """The two do not take turns, as each turn would need all the prompts prefilled again."""
    sizes = bench.sizes
    prompts = bench.prompts.many(sizes.long_sequences, sizes.long_prompt)

    def step_seconds(llm: core.LLM) -> float:
        with _decoding(llm, prompts) as gaps:
            rounds = [
                statistics.mean(itertools.islice(gaps, sizes.steps))
                for _ in range(1 + bench.rounds)
            ]
        return statistics.median(rounds[1:])  # In the first, the card recovers from the prefill.

    plain, fp8 = step_seconds(bench.llm("plain")), step_seconds(bench.llm("FP8 KV"))
    return (
        f"a step of {len(prompts)} x {sizes.long_prompt:,} takes {plain * 1e3:.3f} ms, "
        f"and {fp8 * 1e3:.3f} ms with FP8, which is {plain / fp8:.3f} times as fast"
    )


MEASURES: dict[str, Callable[[Bench], str]] = {
    measure.__name__: measure for measure in (second_turn, no_hits, pause, fp8_kv)
}


def _first_token(
    llm: core.LLM, prompt: list[int], new_tokens: int = 1
) -> tuple[float, core.Completion]:
    """The seconds until the first token, and the whole reply."""
    with wall_clock() as elapsed:
        job = llm.submit(prompt, new_tokens, ignore_eos=True)
        next(iter(job))
    return elapsed.seconds, job.result()


@contextlib.contextmanager
def _decoding(llm: core.LLM, prompts: list[list[int]]) -> Iterator[Iterator[float]]:
    """Once all the prompts are decoding, give the seconds from each step's token to the next's."""

    def arrivals() -> Iterator[float]:
        for _ in jobs[-1]:
            yield time.perf_counter()
        raise core.ArchfitError("a sequence filled its context before the measure had ended")

    preemptions = llm.stats()["preemptions"]
    jobs = [llm.submit(prompt, llm.max_context, ignore_eos=True) for prompt in prompts]
    try:
        for job in jobs:
            next(iter(job))
        yield (later - earlier for earlier, later in itertools.pairwise(arrivals()))
    finally:
        for job in jobs:
            job.cancel()
    has_any_ended = any(job.result().finish_reason != "cancelled" for job in jobs)
    if has_any_ended or llm.stats()["preemptions"] > preemptions:
        raise core.ArchfitError(f"not all {len(jobs)} sequences kept decoding: raise --memory")


def _require_no_hits(completions: list[core.Completion]) -> None:
    if cached := sum(each.cached_tokens for each in completions):
        raise core.ArchfitError(f"{cached} tokens of fresh prompts came from the cache")


def main(config: Path, only: list[str], rounds: int, memory: str, sizes: Sizes) -> None:
    with contextlib.closing(Bench(config, sizes, rounds, memory)) as bench:
        for name in only:
            print(f"{config.name}, {name}: {MEASURES[name](bench)}", flush=True)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", default="48GiB", help="the limit of each LLM")
    parser.set_defaults(sizes=Sizes())
    run_script(main, parser)
