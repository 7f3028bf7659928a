"""Streamed HTTP against `LLM.generate`, on one LLM with random weights and a synthetic tokenizer.

The server runs as in `archfit serve`, and the client of `archfit bench --url` has a process of its
own. Both sides get the same prompts and decode the text. There are as many requests as clients, but
a lone client sends four in turn.

    python -m benchmarks.end_to_end.server benchmarks/configs/Qwen3.5-4B --shapes 1024:128 128:256
"""

import functools
import gc
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import core
from benchmarks.common.random_llm import load
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import take_turns
from core.cli.bench.client import Client, Run
from core.cli.bench.over_http import describe_latency, figures_of
from core.cli.bench.workload import Workload
from core.errors import require_count
from core.server.access import Access, listen
from core.server.process import ServerProcess, Settings

_LONE_CLIENTS_REQUESTS = 4

Prompts = list[list[int]]
Side = Callable[[Prompts, int, int], Run]
"""Times prompts, given the tokens of each reply and the number of clients."""


def main(
    config: Path,
    clients: list[int],
    input_tokens: int,
    output_tokens: int,
    shapes: list[tuple[int, int]] | None,
    rounds: int,
    max_context: int | str,
) -> None:
    require_count("rounds", rounds)
    cases = [
        (Workload(_LONE_CLIENTS_REQUESTS if count == 1 else count, *shape), count)
        for shape, count in itertools.product(shapes or [(input_tokens, output_tokens)], clients)
    ]
    spawn = multiprocessing.get_context("spawn")
    listener = listen("127.0.0.1", 0, may_be_public=False)
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
    with (
        listener,
        ServerProcess(Settings(config.name, {}, Access(), logs_requests=False)) as server,
        load(config, max_batch=max(clients), max_context=max_context) as llm,
        ProcessPoolExecutor(1, spawn, initializer=gc.freeze) as client_process,
        ThreadPoolExecutor(1) as host,
    ):
        print(f"{llm.selection.device}, a context of {llm.max_context:,} tokens", flush=True)

        def over_http(prompts: Prompts, tokens: int, count: int) -> Run:
            return client_process.submit(client.run, config.name, prompts, tokens, count).result()

        server.hand_over(listener)
        hosting = host.submit(server.run, llm)
        try:
            for work, count in cases:
                _compare(llm, over_http, work, count, rounds)
        finally:
            server.stop()
        hosting.result()


def _compare(llm: core.LLM, over_http: Side, work: Workload, clients: int, rounds: int) -> None:
    model = llm.selection.model
    assert model is not None
    work.require_fit(model)
    arguments = work.prompts(model.vocabulary), work.output_tokens, clients
    sides = [
        functools.partial(over_http, *arguments),
        functools.partial(_generate, llm, *arguments),
    ]
    take_turns(sides, 1)  # This warms both up.
    served, direct = take_turns(sides, rounds)
    figures = figures_of(served, work)
    rate = figures["output_tokens_per_s"]
    base = work.requests * work.output_tokens / statistics.median(each.seconds for each in direct)
    print(
        f"{work.requests} x ({work.input_tokens} in, {work.output_tokens} out), "
        f"{clients} at a time: generate {base:.1f} tokens/s, HTTP {rate:.1f}, "
        f"{rate / base:.1%} of generate",
        f"  first token: {describe_latency(figures['first_token_s'])}",
        f"  between tokens: {describe_latency(figures['between_tokens_s'])}",
        f"  seconds of each round: generate {_seconds(direct)}, HTTP {_seconds(served)}",
        sep="\n",
        flush=True,
    )


def _generate(llm: core.LLM, prompts: Prompts, tokens: int, clients: int) -> Run:
    start = time.perf_counter()
    for first in range(0, len(prompts), clients):
        llm.generate(prompts[first : first + clients], tokens, ignore_eos=True)
    return Run(time.perf_counter() - start, replies=[])


def _seconds(runs: list[Run]) -> str:
    return " ".join(f"{each.seconds:.3f}" for each in runs)


def shape(text: str) -> tuple[int, int]:
    input_tokens, output_tokens = map(int, text.split(":"))
    return input_tokens, output_tokens


def context(text: str) -> int | str:
    return text if text == "auto" else int(text)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--input-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument(
        "--shapes",
        type=shape,
        nargs="+",
        metavar="INPUT:OUTPUT",
        help="several pairs, in place of --input-tokens and --output-tokens",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-context", type=context, default="auto")
    run_script(main, parser)
