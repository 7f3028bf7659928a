"""Warm-up steps at the end of loading, so that no request compiles or loads a kernel.

Backends choose kernels by a step's rows and by its decodes, and change their choice only from one
bucket to the next. So one step in each bucket reaches them all, and its smallest is the cheapest.
"""

from collections.abc import Iterable
from typing import Protocol

from core.engine.sampling_params import SamplingParams
from core.engine.sequence import Sequence
from core.models.layers import Model
from core.selection.selection import Selection
from core.tuning.tactics import buckets_up_to

_EVERY_FEATURE = SamplingParams(
    temperature=1.0, top_p=0.5, presence_penalty=1.0, logit_bias={0: 1.0}, logprobs=1
)


class _Engine(Protocol):
    def generate(self, sequences: list[Sequence]) -> Iterable[object]: ...
    def logits(self, tokens: list[int]) -> object: ...


def warm_up(engine: _Engine, selection: Selection, model: Model) -> None:
    max_batch, graph_sizes = selection.memory.max_batch, selection.memory.graph_sizes

    def run(sequences: list[Sequence]) -> None:
        for _ in engine.generate(sequences):
            pass

    # The largest comes first, so that all later steps reuse its memory.
    most = min(model.max_step_tokens, max_batch * model.max_context)
    run(_prompts(most, model.max_context))
    is_tuned = any(choice.winner.backend.tactics for choice in selection.choices.values())
    for rows in _bucket_starts(most, is_tuned):
        if rows <= max(graph_sizes, default=0):  # Graph capture has run these sizes.
            continue
        if rows <= min(model.scored_rows, model.max_context):
            engine.logits([0] * rows)  # This also takes every row through the head.
        else:
            run(_prompts(rows, model.max_context))
    for decodes in graph_sizes or _bucket_starts(max_batch, is_tuned):
        run(_prompts(decodes, 1))
    sequences = [Sequence([0], limit=2, params=_EVERY_FEATURE) for _ in range(max_batch)]
    # One sequence takes a second step, which warms up the filling of placeholders.
    sequences[-1].limit += model.max_context > 1
    run(sequences)


def _bucket_starts(most: int, is_tuned: bool) -> list[int]:
    """Return the smallest row count of each bucket up to `most` rows.

    Without tactics, the buckets are the powers of two.
    """
    ends = [end for end in buckets_up_to(most) if is_tuned or end.bit_count() == 1]
    return [end + 1 for end in (0, *ends) if end < most]


def _prompts(rows: int, longest: int) -> list[Sequence]:
    """Make the fewest prompts that add up to `rows`. Each ends with its first new token."""
    lengths = (min(longest, rows - done) for done in range(0, rows, longest))
    return [Sequence([0] * length, limit=length + 1) for length in lengths]
