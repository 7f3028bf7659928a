"""Continuous batching for one call: which sequences run in the next step, with how many tokens."""

import threading
import time
from collections import deque
from collections.abc import Iterable

import attrs

from core.engine.pool import CachePool, Sequence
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

    def tokens(self) -> list[int]:
        """Return the input token of each row, with 0 for a placeholder."""
        tokens: list[int] = []
        for sequence, span in zip(self.sequences, self.spans, strict=True):
            known = sequence.tokens[span.start : span.start + span.count]
            tokens += known + [0] * (span.count - len(known))
        return tokens


class Scheduler:
    """First come, first served. The pool holds a full context, so the oldest always advances."""

    def __init__(
        self,
        pool: CachePool,
        sequences: Iterable[Sequence],
        max_step_tokens: int,
        preempt_after: float = 0,
    ) -> None:
        """A sequence that another thread ran in the last `preempt_after` seconds stays running."""
        self._pool, self._max_step_tokens = pool, max_step_tokens
        self._preempt_after = preempt_after
        self._waiting = deque(sequences)
        self._running: list[Sequence] = []  # oldest first
        # Maps each sequence with a pending token to its index in the pending step's samples.
        self._pending: dict[Sequence, int] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def next_step(self, pending: Step | None = None) -> Step | None:
        """Plan the next step, or return None if all have finished or wait for another thread.

        The tokens of the `pending` step are counted without being known. If one of them turns out
        to stop its sequence, that sequence's share of this step is wasted.
        """
        sampled = [pending.sequences[index] for index in pending.sample_indices] if pending else []
        self._pending = {sequence: place for place, sequence in enumerate(sampled)}
        # This is safe because the device runs steps in order.
        for sequence in filter(self._is_finished, sampled):
            self._pool.release(sequence)
        self._running = [sequence for sequence in self._running if not self._is_finished(sequence)]

        for sequence in self._running:  # The oldest go first, and preempt the youngest.
            self._grow(sequence)
        self._waiting.extendleft(
            s for s in reversed(self._running) if s not in self._pool.block_tables
        )
        self._running = [s for s in self._running if s in self._pool.block_tables]

        # Only the youngest can be part-way through its prompt, so every decode finds room.
        scheduled: list[tuple[Sequence, int]] = []
        budget = self._max_step_tokens
        while budget and (len(scheduled) < len(self._running) or self._admit()):
            sequence = self._running[len(scheduled)]
            computed = self._pool.block_tables[sequence].computed_tokens
            count = min(self._length(sequence) - computed, budget)
            scheduled.append((sequence, count))
            budget -= count
        scheduled.sort(key=lambda item: item[1] > 1)  # Decodes come first in a batch.
        return self._step(scheduled) if scheduled else None

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + (sequence in self._pending)

    def _is_finished(self, sequence: Sequence) -> bool:
        """Whether the sequence has finished, or will have once its pending token is read."""
        ends_next = sequence in self._pending and self._length(sequence) == sequence.limit
        return ends_next or sequence.finish_reason is not None

    def _step(self, scheduled: list[tuple[Sequence, int]]) -> Step:
        step, rows = Step(sequences=[], spans=[], sample_indices=[], placeholders={}), 0
        for index, (sequence, count) in enumerate(scheduled):
            step.sequences.append(sequence)
            step.spans.append(span := self._advance(sequence, count))
            rows += count
            if span.start + count == self._length(sequence):
                step.sample_indices.append(index)
                if sequence in self._pending:
                    step.placeholders[rows - 1] = self._pending[sequence]
        return step

    def _advance(self, sequence: Sequence, count: int) -> Span:
        table = self._pool.block_tables[sequence]
        span = Span(
            start=table.computed_tokens, count=count, slot=table.slot, pages=tuple(table.pages)
        )
        table.computed_tokens += count
        table.last_use = (threading.get_ident(), time.monotonic())
        return span

    def _grow(self, sequence: Sequence) -> None:
        """Make room for the newest token, preempting others or at last the sequence itself."""
        pool = self._pool
        while sequence in pool.block_tables and not pool.reserve(sequence, self._length(sequence)):
            if not self._preempt_idle_stream():
                pool.release(next(s for s in reversed(self._running) if s in pool.block_tables))

    def _admit(self) -> bool:
        """Start the next waiting sequence, if its whole prompt fits and the others can grow."""
        while self._waiting:
            sequence = self._waiting[0]
            if sequence.finish_reason:  # It was preempted while its stop token was pending.
                self._waiting.popleft()
            elif self._pool.reserve(sequence, self._length(sequence), leave=len(self._running)):
                self._running.append(self._waiting.popleft())
                return True
            elif not self._preempt_idle_stream():
                break
        return False

    def _preempt_idle_stream(self) -> bool:
        """Preempt a sequence of another call, which is a stream that is not being read now."""
        ours = set(self._running)
        for sequence, table in self._pool.block_tables.items():
            thread, when = table.last_use
            idle = thread == threading.get_ident() or time.monotonic() - when >= self._preempt_after
            if idle and sequence not in ours:
                self._pool.release(sequence)
                return True
        return False
