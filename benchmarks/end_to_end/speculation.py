"""Decode with `speculation="auto"` against plain decode, at synthetic rates of acceptance.

    python -m benchmarks.end_to_end.speculation benchmarks/configs/Qwen3.5-4B

The weights are random, and each draft is right with a set probability. That shows what speculation
gains at such a rate, and nothing of the rate that a real model has. The token decides a MoE's
routing, so drafts bring in other experts, and miss offloaded ones.

Both engines are loaded at once and take turns, so each needs a `--memory-limit` that leaves room
for the other. A limit below the size of the weights offloads experts.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import core
from benchmarks.common.random_llm import routed_by_token
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import take_turns
from core.cli.bench.decode import time_decode
from core.cli.bench.loaded import Loaded
from core.cli.bench.synthetic import SyntheticAcceptance
from core.cli.bench.timeline import medians
from core.cli.bench.workload import Workload
from core.engine.engine import Engine


def main(
    config: Path,
    batches: list[int],
    rates: list[float],
    input_tokens: int,
    output_tokens: int,
    rounds: int,
    draft_tokens: int | None = None,
    **keywords: Any,
) -> None:
    works = [Workload(batch, input_tokens, output_tokens) for batch in batches]
    # The context leaves room for drafts up to the end of a reply.
    keywords |= {"max_batch": max(batches), "max_context": 2 * works[0].length}
    off = core.select_backends(config, **keywords)
    auto = core.select_backends(config, speculation="auto", draft_tokens=draft_tokens, **keywords)
    acceptance = SyntheticAcceptance(auto, rates[0])
    with _loaded(off, works[0]) as plain, _loaded(auto, works[0], acceptance) as drafting:
        speculation = drafting.model.speculation
        assert speculation is not None
        drafts = f"up to {speculation.counts[-1]} {speculation.drafter} drafts"
        experts = ", offloaded experts" if auto.memory.slots else ""
        print(f"{auto.device}, {config.name}, {drafts}{experts}", flush=True)
        for work, rate in itertools.product(works, rates):
            acceptance.set_rate(rate)
            _compare(plain, drafting, work, rate, rounds)


@contextlib.contextmanager
def _loaded(
    selection: core.Selection, work: Workload, acceptance: SyntheticAcceptance | None = None
) -> Iterator[Loaded]:
    model = selection.model
    assert model is not None
    weights = routed_by_token(model, selection.device.torch_device)
    with contextlib.closing(Engine(selection, model, weights, acceptance)) as engine:
        loaded = Loaded(selection, model, engine)
        loaded.require_finite_logits(work.prompts(model.vocabulary)[0])
        yield loaded


def _compare(plain: Loaded, drafting: Loaded, work: Workload, rate: float, rounds: int) -> None:
    time_decode(drafting, work)  # The policy has to forget the last rate, and to time its steps.
    runs = [functools.partial(time_decode, each, work) for each in (plain, drafting)]
    base, found = map(medians, take_turns(runs, rounds))
    if (rows := min(base["decode_batch"], found["decode_batch"])) != work.requests:
        raise core.ArchfitError(f"only {rows} of {work.requests} sequences were decoded at a time")
    without, with_drafts = base["decode_tokens_per_s"], found["decode_tokens_per_s"]
    print(
        f"batch {work.requests}, synthetic rate {rate:g}: plain {without:,.1f} tokens/s, "
        f"auto {with_drafts:,.1f}, ratio {with_drafts / without:.3f}; a step has "
        f"{found['drafts_per_step']:.2f} drafts and {found['tokens_per_step']:.2f} tokens, "
        f"and takes {found['time_per_token_s'] * found['tokens_per_step'] * 1e3:.3f} ms",
        flush=True,
    )


if __name__ == "__main__":
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("config", type=Path)
    add("--batches", type=int, nargs="+", default=[1, 32])
    add("--rates", type=float, nargs="+", default=[0.8, 0.0])
    add("--input-tokens", type=int, default=1024)
    add("--output-tokens", type=int, default=512)
    add("--rounds", type=int, default=3)
    add("--draft-tokens", type=int, help="the most drafts in a step")
    add("--memory-limit", default="45%", help="of each engine, such as 16GiB")
    add("--moe-backend", default="auto", help="fused, offload or auto")
    run_script(main, parser)
