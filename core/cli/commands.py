"""The commands that take a model."""

import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import core
from core.cli.bench.rows import decode_rows, draft_rows, serving_rows, text_rows, throughput_rows
from core.cli.followers import is_follower
from core.cli.options import Json, given_flags
from core.device.allocation import explaining_shortage
from core.errors import printable
from core.ops import Traffic
from core.planning.memory import DEFAULT_MAX_BATCH
from core.units import format_bytes

if TYPE_CHECKING:
    from core.cli.bench.workload import Workload

Model = Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")]
_FLAGS_WITH_URL = ("--revision", "--max-batch")
_INPUT_TOKENS = 1024


def plan(
    model: Annotated[str | None, typer.Argument(help="Its weights are not read.")] = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Show which backend runs each layer, why the others do not, and the memory needed."""
    logging.getLogger("archfit").setLevel(logging.ERROR)  # the plan has the warnings in it
    selection = core.select_backends(model, **keywords)
    print(json.dumps(selection.to_dict(), indent=2) if as_json else selection)


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "What is a GPU, in two sentences?",
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    max_new_tokens: Annotated[int, typer.Option(help="The longest reply.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among so many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample within this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes a sample repeatable.")] = None,
    **keywords: Any,
) -> None:
    """Answer a prompt, streaming the text."""
    if not prompt:
        raise core.ArchfitError("the prompt is empty")
    is_silent = is_follower(keywords)
    # The log reports where the experts live, and how fast the weights loaded.
    logging.getLogger("archfit").setLevel(logging.ERROR if is_silent else logging.INFO)
    with core.LLM(model, **keywords) as llm:
        pieces = llm.stream(
            [{"role": "user", "content": prompt}] if chat and llm.has_chat_template else prompt,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        start, times, is_terminal = time.perf_counter(), [], sys.stdout.isatty()
        for piece in pieces:
            times.append(time.perf_counter())
            if not is_silent:
                print(printable(piece.text) if is_terminal else piece.text, end="", flush=True)
    if is_silent:
        return
    print(flush=True)
    if piece.finish_reason == "length":
        is_full = len(times) < max_new_tokens
        limit = "the end of the context (--max-context)" if is_full else "--max-new-tokens"
        print(f"the reply was cut off by {limit}", file=sys.stderr)
    facts = [f"{len(times)} tokens on {llm.selection.device}"]
    facts.append(f"the first after {times[0] - start:.2f} s")
    if len(times) > 1:
        facts.append(f"then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s")
    print(", ".join(facts), file=sys.stderr)
    if traffic := llm.selection.traffic():
        print(f"offloaded experts: {_describe_traffic(traffic)}", file=sys.stderr)


def bench(
    model: Model,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Time decode with this many prompts. Default: 1.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="Time serving this many, --max-batch at a time.")
    ] = None,
    input_tokens: Annotated[int, typer.Option(help="Of every prompt.")] = _INPUT_TOKENS,
    output_tokens: Annotated[int, typer.Option(help="Of every reply.")] = 128,
    repeats: Annotated[int, typer.Option(help="Timed runs, whose medians are shown.")] = 3,
    real_weights: Annotated[
        bool, typer.Option("--real-weights", help="Load the checkpoint, not only its config.")
    ] = False,
    prompts: Annotated[
        Path | None, typer.Option(help="Time replies to this file's lines. Needs --real-weights.")
    ] = None,
    synthetic_acceptance: Annotated[
        float | None,
        typer.Option(help="The chance that a draft is right, 0 to 1. For random weights."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Time the server at this address, with --max-batch clients.")
    ] = None,
    as_json: Json = False,
    **keywords: Any,
) -> None:
    """Measure decode or serving against the roofline, or a running server over HTTP."""
    from core.cli.bench.measure import measure
    from core.cli.bench.text import measure_text
    from core.cli.bench.workload import Workload

    if batch and requests:
        raise core.ArchfitError("--requests takes its concurrency from --max-batch, not --batch")
    if real_weights and synthetic_acceptance is not None:
        raise core.ArchfitError("--synthetic-acceptance is for random weights, not --real-weights")
    if prompts and (batch or requests or input_tokens != _INPUT_TOKENS):
        raise core.ArchfitError("--prompts replaces --batch, --requests and --input-tokens")
    work = Workload(requests or batch or 1, input_tokens, output_tokens)
    if url is not None:
        unused = [flag for flag in given_flags(keywords) if flag not in _FLAGS_WITH_URL]
        unused += ["--real-weights"] * real_weights + ["--prompts"] * bool(prompts)
        if unused := unused + ["--synthetic-acceptance"] * (synthetic_acceptance is not None):
            raise core.ArchfitError(
                f"--url takes no {' or '.join(unused)}: the server has its own settings"
            )
        if batch and keywords["max_batch"] is not None:
            raise core.ArchfitError(
                "with --url, --batch is the number of clients: drop --max-batch"
            )
        clients = batch or keywords["max_batch"]
        _bench_server(url, model, keywords["revision"], work, clients, repeats, as_json)
        return
    if prompts and not real_weights:
        raise core.ArchfitError("--prompts needs --real-weights: random weights cannot read them")
    if batch and batch > DEFAULT_MAX_BATCH and keywords["max_batch"] is None:
        keywords["max_batch"] = batch
    logging.getLogger("archfit").setLevel(logging.INFO)
    selection = core.select_backends(model, **keywords)
    with explaining_shortage(selection.device.torch_device):
        if prompts:
            result = measure_text(selection, prompts, output_tokens, repeats)
        else:
            result = measure(
                selection,
                work,
                repeats,
                serving=bool(requests),
                real_weights=real_weights,
                synthetic_rate=synthetic_acceptance,
            )
    print(json.dumps(result, indent=2) if as_json else _bench_table(selection, result))


def _bench_table(selection: "core.Selection", result: dict[str, Any]) -> str:
    rows = {"device": str(selection.device)}
    if result["mode"] == "text":
        rows |= text_rows(result)
    else:
        lengths = f"{result['input_tokens']} tokens in, {result['output_tokens']} out"
        rows["work"] = f"{result['requests']} x ({lengths}), {result['weights']} weights"
        rows |= serving_rows(result) if result["mode"] == "serving" else decode_rows(result)
        peak, planned = result["peak_bytes"], selection.memory.planned_bytes
        rows["peak memory"] = f"{format_bytes(peak)}, planned {format_bytes(planned)}"
    if selection.model and selection.model.speculation:
        rows |= draft_rows(result)
    if offload := result.get("offload"):
        traffic = Traffic(*(offload[field] for field in Traffic._fields))
        rows["offload"] = f"{_describe_traffic(traffic)} in a run, prefill included"
    return "\n".join(f"{name:<13}{value}" for name, value in rows.items())


def _bench_server(
    url: str,
    model: str,
    revision: str | None,
    work: "Workload",
    clients: int | None,
    repeats: int,
    as_json: bool,
) -> None:
    from core.cli.bench.client import Client
    from core.cli.bench.over_http import describe_latency, measure_server

    client = Client(url, os.environ.get("ARCHFIT_API_KEY"))
    clients = DEFAULT_MAX_BATCH if clients is None else clients
    result = measure_server(client, model, revision, work, clients, repeats)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    rows = {
        "server": printable(f"{result['served_model']} at {result['url']}"),
        "work": f"{work.requests} x ({work.input_tokens} tokens in, {work.output_tokens} out)",
        **throughput_rows(result),
        "first token": describe_latency(result["first_token_s"]),
        "between tokens": describe_latency(result["between_tokens_s"]),
    }
    print("\n".join(f"{name:<16}{value}" for name, value in rows.items()))


def _describe_traffic(traffic: Traffic) -> str:
    return f"hit rate {traffic.hit_rate:.1%}, {format_bytes(traffic.bytes_moved)} moved"
