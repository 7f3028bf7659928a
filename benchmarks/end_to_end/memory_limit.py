"""Serve a ragged load under a memory limit, and compare the measured peak with the plan's.

python -m benchmarks.end_to_end.memory_limit CONFIG [--limit 11GiB]
"""

import random

import torch

import core
from benchmarks.common.script import new_parser, run_script
from core.checkpoint.random import random_weights
from core.cli.bench.measure import peak_memory
from core.engine.engine import Engine
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.units import format_bytes

REQUESTS = 96


def main(folder: str, limit: str) -> None:
    selection = core.select_backends(folder, device="cuda", memory_limit=limit)
    model, memory, device = selection.model, selection.memory, selection.device.torch_device
    assert model is not None
    engine = Engine(selection, model, random_weights(device))
    lengths = random.Random(0)
    for params in (SamplingParams(), SamplingParams(temperature=1.0, top_p=0.9, logprobs=5)):
        sequences = [Sequence([1] * (model.max_context - 8), model.max_context, params)]
        for _ in range(REQUESTS):
            prompt = lengths.choices(range(model.vocabulary), k=int(3000 ** lengths.random()))
            sequences.append(Sequence(prompt, len(prompt) + lengths.randint(1, 128), params))
        for _ in engine.generate(sequences):
            pass
    peak = peak_memory(device)
    print(
        f"{selection.device}, limit {limit}, max_batch {memory.max_batch}, graphs "
        f"{selection.cuda_graphs}: peak {format_bytes(peak)}; the plan needs "
        f"{format_bytes(memory.needed_bytes)}, and {format_bytes(memory.planned_bytes)} "
        "with its whole pools"
    )
    tensors, held = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    print(
        f"of that peak: tensors {format_bytes(tensors)}, torch's cache "
        f"{format_bytes(held - tensors)}, outside torch {format_bytes(peak - held)}"
    )


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("folder", metavar="config")
    parser.add_argument("--limit", default="11GiB")
    run_script(main, parser)
