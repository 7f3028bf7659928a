"""Serve a ragged load within a limit or a rehearsed card, and compare the peak with the plan's.

    python -m benchmarks.end_to_end.memory_limit CONFIG --limit 11GiB
    python -m benchmarks.end_to_end.memory_limit CONFIG --device rehearse:v100 --as-served

The first request of each round fills the context. The exit status is 1 if the peak is above the
plan's. The peak is the whole card's, so nothing else may use it meanwhile.
"""

import random
from typing import Any

import torch

import core
from benchmarks.common.script import new_parser, run_script
from core.checkpoint.random import random_weights
from core.cli.app import FOR_CONVERSATIONS
from core.cli.bench.measure import peak_memory
from core.engine.engine import Engine
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.selection.selection import Selection
from core.units import format_bytes

REQUESTS = 96


def main(
    folder: str, device: str, limit: str | None, max_context: int | None, as_served: bool
) -> int:
    keywords: dict[str, Any] = dict(FOR_CONVERSATIONS) if as_served else {}
    keywords |= {"max_context": max_context} if max_context else {}
    selection = core.select_backends(folder, device=device, memory_limit=limit, **keywords)
    serve(selection)
    return int(not is_within_plan(selection))


def serve(selection: Selection) -> None:
    model = selection.model
    assert model is not None
    engine = Engine(selection, model, random_weights(selection.device.torch_device))
    lengths = random.Random(0)
    for params in (SamplingParams(), SamplingParams(temperature=1.0, top_p=0.9, logprobs=5)):
        longest = lengths.choices(range(model.vocabulary), k=model.max_context - 8)
        sequences = [Sequence(longest, model.max_context, params)]
        for _ in range(REQUESTS):
            prompt = lengths.choices(range(model.vocabulary), k=int(3000 ** lengths.random()))
            sequences.append(Sequence(prompt, len(prompt) + lengths.randint(1, 128), params))
        for _ in engine.generate(sequences):
            pass
        for sequence in sequences:
            if len(sequence.tokens) < sequence.limit:
                raise core.ArchfitError(f"a request ended early: {sequence.problem}")


def is_within_plan(selection: Selection) -> bool:
    """Print the peak so far beside the plan's figures."""
    model, memory, device = selection.model, selection.memory, selection.device.torch_device
    assert model is not None
    peak = peak_memory(device)
    print(
        f"{selection.device}, {format_bytes(memory.available_bytes)} available, max_context "
        f"{model.max_context}, max_batch {memory.max_batch}, graphs "
        f"{selection.cuda_graphs}: peak {format_bytes(peak)}; the plan needs "
        f"{format_bytes(memory.needed_bytes)}, and {format_bytes(memory.planned_bytes)} "
        "with its whole pools"
    )
    tensors, held = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    print(
        f"of that peak: tensors {format_bytes(tensors)}, torch's cache "
        f"{format_bytes(held - tensors)}, outside torch {format_bytes(peak - held)}"
    )
    return peak <= memory.planned_bytes


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", metavar="config")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--limit")
    parser.add_argument("--max-context", type=int)
    parser.add_argument("--as-served", action="store_true", help="with `archfit serve`'s defaults")
    run_script(main, parser)
