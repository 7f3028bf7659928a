"""One run through an engine, step by step."""

import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple, Self

import attrs

from core.cli.bench.loaded import Loaded
from core.engine.sequence import Sequence


class Decode(NamedTuple):
    """A step without prompts. It gives a sequence several tokens if it accepts drafts."""

    seconds: float
    contexts: list[int]
    """The length before the step of each sequence that gained from it."""

    tokens: int
    """What they gained in all, without what came after the end of a reply."""

    drafts: int
    """Of each sequence."""


@attrs.frozen(kw_only=True)
class Timeline:
    """Its times are by the wall clock, which includes the scheduler, the sampler and every copy."""

    seconds: float
    first_tokens_s: list[float]
    decodes: list[Decode]
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int

    @classmethod
    def of_run(cls, loaded: Loaded, sequences: list[Sequence]) -> Self:
        """Step the engine as the loop of an `LLM` does."""
        engine, firsts, decodes = loaded.engine, [], []
        counts, lengths = engine.counts.copy(), dict[Sequence, int]()
        loaded.selection.pools.restart_count()
        start = before = time.perf_counter()
        for step in engine.generate(sequences):
            now, sampled = time.perf_counter(), step.sampled
            if new := sum(sequence not in lengths for sequence in sampled):
                firsts += [now - start] * new
            elif not step.has_prompts:
                # A step may be launched before it is known that one of its replies has ended.
                grown = [each for each in sampled if len(each.tokens) > lengths[each]]
                if contexts := [lengths[each] for each in grown]:
                    tokens = sum(len(each.tokens) for each in grown) - sum(contexts)
                    decodes.append(Decode(now - before, contexts, tokens, step.drafts))
            lengths.update((sequence, len(sequence.tokens)) for sequence in sampled)
            before = now
        counts = engine.counts - counts
        return cls(
            seconds=before - start,
            first_tokens_s=firsts,
            decodes=decodes,
            generated_tokens=counts["generated_tokens"],
            drafted_tokens=counts["drafted_tokens"],
            accepted_tokens=counts["accepted_tokens"],
        )

    def draft_figures(self, decodes: list[Decode]) -> dict[str, float]:
        """The counts are the whole run's. The means are for one sequence in one of `decodes`."""
        rows = sum(len(step.contexts) for step in decodes) or 1
        return {
            "drafted_tokens": self.drafted_tokens,
            "accepted_tokens": self.accepted_tokens,
            "drafts_per_step": sum(step.drafts * len(step.contexts) for step in decodes) / rows,
            "tokens_per_step": sum(step.tokens for step in decodes) / rows,
        }


def medians(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    first, *others = runs
    return {key: statistics.median_low(run[key] for run in (first, *others)) for key in first}
