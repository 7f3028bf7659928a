"""The growth of memory over thousands of ragged requests, and what compiles or tunes meanwhile."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common.context import Context
from benchmarks.common.figure import Figure
from benchmarks.common.resources import first_uses, resource_usage, series
from benchmarks.common.settings import shape
from core import ArchfitError
from core.cli.bench.loaded import Loaded
from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.units import MiB

REQUESTS = 5000
SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=0.8),
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, presence_penalty=1.5),
    SamplingParams(logit_bias={0: -1.0}, logprobs=2),
)

_ROUNDS = 10
_MOST_AT_ONCE, _MOST_NEW_TOKENS = 256, 32


def run(context: Context) -> Iterator[Figure]:
    config = context.config()
    yield from soak(config, context.load(config), context.size(REQUESTS, quick=20))


def soak(config: Path, loaded: Loaded, requests: int) -> Iterator[Figure]:
    """A tenth as many come first, to warm the allocators up. What those compile counts too."""
    where, rng = loaded.selection.device.torch_device, random.Random(0)
    readings, tokens = [], 0
    with first_uses() as firsts:
        for _ in range(1 + _ROUNDS):
            tokens += _serve(loaded, requests // _ROUNDS, rng)
            readings.append(resource_usage(where))

    configuration = {
        "config": shape(config),
        "requests": requests,
        "max_batch": loaded.selection.memory.max_batch,
        "max_context": loaded.model.max_context,
        "max_step_tokens": loaded.model.max_step_tokens,
    }
    yield Figure(
        name="soak: compiled or tuned",
        configuration=configuration,
        value=len(firsts),
        unit="kernels",
        higher_is_better=False,
        details={"which": firsts, "tokens_served": tokens},
    )
    for side, fields in {
        "device": ("device_bytes", "torch_bytes", "tensor_bytes"),
        "host": ("resident_bytes", "pinned_bytes"),
    }.items():
        details = series(readings, *fields)
        yield Figure(
            name=f"soak: growth of {side} memory",
            configuration=configuration,
            value=max(max(values) - values[0] for values in details.values()) / MiB,
            unit="MiB",
            higher_is_better=False,
            details=details,
        )


def _serve(loaded: Loaded, requests: int, rng: random.Random) -> int:
    """In calls of any size, so that the engine is at times full and at times all but idle."""
    tokens = 0
    while requests:
        count = min(requests, round(_MOST_AT_ONCE ** rng.random()))
        sequences = [_request(loaded, rng) for _ in range(count)]
        for _ in loaded.engine.generate(sequences):
            pass
        is_held = loaded.engine.scheduler.cache.block_tables
        if is_held or any(len(s.tokens) != s.limit for s in sequences):
            raise ArchfitError("a call ended with a request unfinished, or with its pages held")
        requests -= count
        tokens += sum(sequence.limit for sequence in sequences)
    return tokens


def _request(loaded: Loaded, rng: random.Random) -> Sequence:
    model = loaded.model
    length = _mostly_short(model.max_context - 1, rng)
    limit = min(length + _mostly_short(_MOST_NEW_TOKENS, rng), model.max_context)
    prompt = rng.choices(range(model.vocabulary), k=length)
    return Sequence(prompt, limit, rng.choice(SAMPLINGS), rng.getrandbits(32))


def _mostly_short(most: int, rng: random.Random) -> int:
    """Of up to 4,095, half are 8 or less and one in twelve is over 1,024."""
    return round(float(most ** (rng.random() ** 2)))
