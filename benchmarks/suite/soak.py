"""Thousands of ragged requests, over which memory must stay flat and nothing compile or tune."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.suite.context import QWEN_4B, Context
from benchmarks.suite.figure import Figure
from benchmarks.suite.gauges import first_uses, holdings, series
from benchmarks.suite.settings import shape
from core import ArchfitError
from core.cli.bench.loaded import Loaded
from core.engine.pool import Sequence
from core.engine.sampling import Sampling
from core.units import MiB

REQUESTS = 5000
SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.8),
    Sampling(),
    Sampling(temperature=0.8, top_k=40, top_p=0.9),
)

_ROUNDS = 10
_MOST_AT_ONCE, _MOST_NEW_TOKENS = 256, 32
_FLAT_MIB = 32
"""Allocators grow in steps, of 20 MiB for torch's middling tensors."""


def run(context: Context) -> Iterator[Figure]:
    yield from soak(QWEN_4B, context.load(QWEN_4B), REQUESTS)


def soak(config: Path, loaded: Loaded, requests: int) -> Iterator[Figure]:
    """A tenth as many come first, to warm the allocators up. Not even those may compile."""
    where, draws = loaded.selection.device.torch_device, random.Random(0)
    readings, tokens = [], 0
    with first_uses() as firsts:
        for _ in range(1 + _ROUNDS):
            tokens += _serve(loaded, requests // _ROUNDS, draws)
            readings.append(holdings(where))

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
        bar=0,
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
            bar=_FLAT_MIB,
            higher_is_better=False,
            details=details,
        )


def _serve(loaded: Loaded, requests: int, draws: random.Random) -> int:
    """In calls of any size, so that the engine is at times full and at times all but idle."""
    tokens = 0
    while requests:
        count = min(requests, round(_MOST_AT_ONCE ** draws.random()))
        sequences = [_request(loaded, draws) for _ in range(count)]
        for _ in loaded.engine.generate(sequences, draws.choice(SAMPLINGS)):
            pass
        if loaded.engine.pool.block_tables or any(len(s.tokens) != s.limit for s in sequences):
            raise ArchfitError("a call ended with a request unfinished, or with its pages held")
        requests -= count
        tokens += sum(sequence.limit for sequence in sequences)
    return tokens


def _request(loaded: Loaded, draws: random.Random) -> Sequence:
    model = loaded.model
    length = _mostly_short(model.max_context - 1, draws)
    limit = min(length + _mostly_short(_MOST_NEW_TOKENS, draws), model.max_context)
    return Sequence(draws.choices(range(model.vocabulary), k=length), limit, draws.getrandbits(32))


def _mostly_short(most: int, draws: random.Random) -> int:
    """Of up to 4,095, half are 8 or less and one in twelve is over 1,024."""
    return round(float(most ** (draws.random() ** 2)))
