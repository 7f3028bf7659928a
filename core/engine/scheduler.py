"""Continuous batching: which sequences run in the next step, and with how many tokens.

The scheduler has no thread, lock or clock. The same calls always give the same steps, which is what
keeps several ranks together.
"""

from collections import OrderedDict

import attrs

from core.engine.pool import CachePool
from core.engine.sequence import Sequence
from core.ops import Span


@attrs.frozen
class Step:
    sequences: list[Sequence]
    spans: list[Span]
    sample_indices: list[int]
    """The indices of the sequences that reach their last token, so that their next is sampled."""

    placeholders: dict[int, int]
    """For each row whose token is still pending, that token's index in the last step's samples."""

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
    """First come, first served. The pool holds a full context, so the oldest always advances."""

    def __init__(self, pool: CachePool, max_step_tokens: int) -> None:
        self.pool, self._max_step_tokens = pool, max_step_tokens
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        """The sequences that hold a slot and pages, the oldest first."""

        self.preemptions = 0
        # Maps each sequence with a pending token to its index in the pending step's samples.
        self._pending: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished or been cancelled, if it is still here.

        Its pages are free at once, even if a pending step uses them: steps run in order.
        """
        self.waiting.pop(sequence, None)
        if sequence in self.pool.block_tables:
            self.running.remove(sequence)
            self.pool.release(sequence)

    def clear(self) -> None:
        """Forget every sequence, whatever state an exception has left things in."""
        self.waiting, self.running, self._pending = OrderedDict(), [], {}
        self.pool.clear()

    def next_step(self, pending: Step | None = None) -> Step | None:
        """Plan the next step, or return None if there is nothing to run.

        The tokens of the `pending` step are counted without being known. If one of them turns out
        to stop its sequence, that sequence's share of this step is wasted.
        """
        self._pending = {s: place for place, s in enumerate(pending.sampled if pending else ())}
        for sequence in self._pending:
            if self._length(sequence) >= sequence.limit:
                self.remove(sequence)
        for sequence in self.running:  # The oldest go first, and preempt from the list's end.
            self._grow(sequence)

        # Only the youngest can be part-way through its prompt, so every decode finds room.
        scheduled: list[tuple[Sequence, int]] = []
        budget = self._max_step_tokens
        while budget and (len(scheduled) < len(self.running) or self._admit()):
            sequence = self.running[len(scheduled)]
            computed = self.pool.block_tables[sequence].computed_tokens
            count = min(self._length(sequence) - computed, budget)
            scheduled.append((sequence, count))
            budget -= count
        scheduled.sort(key=lambda item: item[1] > 1)  # Decodes come first in a batch.
        return self._step(scheduled) if scheduled else None

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + (sequence in self._pending)

    def _step(self, scheduled: list[tuple[Sequence, int]]) -> Step:
        step, rows = Step(sequences=[], spans=[], sample_indices=[], placeholders={}), 0
        for index, (sequence, count) in enumerate(scheduled):
            step.sequences.append(sequence)
            step.spans.append(span := self._advance(sequence, count))
            rows += count
            if span.start + count == sequence.limit:  # Only its prompt's logits were wanted.
                self.remove(sequence)
            elif span.start + count == self._length(sequence):
                step.sample_indices.append(index)
                if sequence in self._pending:
                    step.placeholders[rows - 1] = self._pending[sequence]
        return step

    def _advance(self, sequence: Sequence, count: int) -> Span:
        table = self.pool.block_tables[sequence]
        span = Span(
            start=table.computed_tokens, count=count, slot=table.slot, pages=tuple(table.pages)
        )
        table.computed_tokens += count
        return span

    def _grow(self, sequence: Sequence) -> None:
        """Make room for the newest token, preempting younger sequences or at last this one."""
        while not self.pool.reserve(sequence, self._length(sequence)):
            self.pool.release(youngest := self.running.pop())
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is sequence:
                return

    def _admit(self) -> bool:
        """Start the next waiting sequence, if its whole prompt fits and the others can grow."""
        if (sequence := next(iter(self.waiting), None)) is None:
            return False
        if not self.pool.reserve(sequence, self._length(sequence), leave=len(self.running)):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        return True
