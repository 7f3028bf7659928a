"""Continuous batching: which sequences run in the next step, and with how many tokens.

The scheduler has no thread, lock or clock. The same calls always give the same steps, which is what
keeps several ranks together.
"""

from collections import OrderedDict

import attrs

from core.engine.cache.manager import CacheManager, Copy
from core.engine.sequence import Sequence
from core.ops import Span


@attrs.frozen
class Step:
    sequences: list[Sequence]
    group_spans: list[list[Span]]
    """For each KV group, a span for each sequence. The groups differ only in their pages."""

    sampler_rows: list[int]
    sample_indices: list[int]
    """The indices of the sequences that reach their last token, so that their next is sampled."""

    placeholders: dict[int, int]
    """For each row whose token is still pending, that token's index in the last step's samples."""

    copies: list[Copy]
    """What moves within the caches before the forward pass."""

    @property
    def spans(self) -> list[Span]:
        return self.group_spans[0]

    @property
    def is_decode(self) -> bool:
        all_sampled = len(self.sample_indices) == len(self.spans)
        return all_sampled and all(span.count == 1 for span in self.spans)

    @property
    def sampled(self) -> list[Sequence]:
        return [self.sequences[index] for index in self.sample_indices]

    def tokens(self) -> list[int]:
        """Return the input token of each row, with 0 for a placeholder."""
        tokens: list[int] = []
        for sequence, span in zip(self.sequences, self.spans, strict=True):
            known = sequence.tokens[span.start : span.start + span.count]
            tokens += known + [0] * (span.count - len(known))
        return tokens


class Scheduler:
    """First come, first served. Every pool has room for one sequence, so the oldest advances."""

    def __init__(
        self, cache: CacheManager, step_tokens: int, beside_decodes: int | None = None
    ) -> None:
        """A step has up to `step_tokens`, or up to `beside_decodes` while a reply is under way."""
        self.cache = cache
        self._step_tokens, self._beside_decodes = step_tokens, beside_decodes or step_tokens
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        """The sequences that hold a slot and pages, the oldest first."""

        self.preemptions = self.cached_tokens = 0
        # Maps each sequence with a pending token to its index in the pending step's samples.
        self._pending: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or been cancelled, if it is still here."""
        self.waiting.pop(sequence, None)
        if sequence in self.cache.block_tables:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def clear(self) -> None:
        """Forget every sequence and prefix, whatever state an exception has left things in."""
        self.waiting, self.running, self._pending = OrderedDict(), [], {}
        self.cache.clear()

    def next_step(self, pending: Step | None = None) -> Step | None:
        """Plan the next step, or return None if there is nothing to run. It must then be launched.

        The tokens of the `pending` step are counted without being known. If one of them turns out
        to stop its sequence, that sequence's share of this step is wasted.
        """
        self._pending = {s: place for place, s in enumerate(pending.sampled if pending else ())}
        for sequence in self._pending:
            if self._length(sequence) >= sequence.limit:
                self.remove(sequence)
        for sequence in self.running:
            self.cache.commit(sequence)
        for sequence in self.running:  # The oldest go first, and preempt from the list's end.
            self._grow(sequence)

        is_replying = any(self._length(s) > s.prompt_length for s in self.running)
        budget = self._beside_decodes if is_replying else self._step_tokens
        scheduled: list[tuple[Sequence, int]] = []
        while budget > 0 and (len(scheduled) < len(self.running) or self._admit(budget)):
            sequence = self.running[len(scheduled)]
            younger = len(self.running) - len(scheduled) - 1  # Each of them is left a row.
            if (count := min(self._wanted(sequence), budget - younger)) > 1:
                count = self.cache.fit_chunk(sequence, count)
            scheduled.append((sequence, count))
            budget -= count
        scheduled.sort(key=lambda item: item[1] > 1)  # Decodes come first in a batch.
        return self._step(scheduled) if scheduled else None

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + (sequence in self._pending)

    def _wanted(self, sequence: Sequence) -> int:
        """How many tokens it could run now. A slot can be copied only between two steps."""
        table = self.cache.block_tables[sequence]
        return min([self._length(sequence), *table.next_snapshots]) - table.computed_tokens

    def _step(self, scheduled: list[tuple[Sequence, int]]) -> Step:
        copies, self.cache.copies = self.cache.copies, []
        step, rows = Step([], [[] for _ in self.cache.groups], [], [], {}, copies), 0
        for index, (sequence, count) in enumerate(scheduled):
            table = self.cache.block_tables[sequence]
            step.sequences.append(sequence)
            step.sampler_rows.append(table.sampler_row)
            for spans, pages in zip(step.group_spans, table.pages, strict=True):
                spans.append(
                    Span(start=table.computed_tokens, count=count, slot=table.slot, pages=pages[:])
                )
            table.computed_tokens += count
            rows += count
            if table.computed_tokens == sequence.limit:  # Only its prompt's logits were wanted.
                self.remove(sequence)
            elif table.computed_tokens == self._length(sequence):
                step.sample_indices.append(index)
                if sequence in self._pending:
                    step.placeholders[rows - 1] = self._pending[sequence]
        return step

    def _grow(self, sequence: Sequence) -> None:
        """Make room for the newest token, preempting younger sequences or at last this one."""
        while not self.cache.grow(sequence, self._length(sequence)):
            self.cache.release(youngest := self.running.pop())
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is sequence:
                return

    def _admit(self, budget: int) -> bool:
        """Start the next waiting sequence, if its prefill fits and the others can grow."""
        if (sequence := next(iter(self.waiting), None)) is None:
            return False
        if not self.cache.admit(sequence, self._length(sequence), budget, leave=len(self.running)):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = self.cache.block_tables[sequence].computed_tokens
            self.cached_tokens += sequence.cached_tokens
        return True
