"""Continuous batching for the sequences of one call: who goes into the next step, and how far."""

import threading
import time
from collections import deque
from collections.abc import Iterable

import attrs

from core.engine.pool import Pool, Sequence
from core.ops import Span


@attrs.frozen
class Step:
    sequences: list[Sequence]
    spans: list[Span]
    due: list[int]
    """Which of the sequences reach their last token, so that their next one is sampled."""

    @property
    def is_decode(self) -> bool:
        return len(self.due) == len(self.spans) and all(span.count == 1 for span in self.spans)

    def tokens(self) -> list[int]:
        return [
            token
            for sequence, span in zip(self.sequences, self.spans, strict=True)
            for token in sequence.tokens[span.start : span.start + span.count]
        ]


class Scheduler:
    """First come, first served. The pool holds a full context, so the oldest always gets on."""

    def __init__(
        self, pool: Pool, sequences: Iterable[Sequence], max_step_tokens: int, patience: float = 0
    ) -> None:
        """It takes no lease that another thread has used in the last `patience` seconds."""
        self._pool, self._max_step_tokens, self._patience = pool, max_step_tokens, patience
        self._waiting = deque(sequences)
        self._running: list[Sequence] = []  # oldest first

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def next_step(self) -> Step | None:
        """None once every sequence has finished, or while all wait for another thread's."""
        for sequence in self._running:  # the oldest first, so that they take from the youngest
            if sequence in self._pool.leases:
                self._grow(sequence)
        going_on = [sequence for sequence in self._running if not sequence.finish_reason]
        self._running = [s for s in going_on if s in self._pool.leases]
        self._waiting.extendleft(s for s in reversed(going_on) if s not in self._pool.leases)

        # Only the youngest can be part-way through its prompt, so every decode finds room.
        shares: list[tuple[Sequence, int]] = []
        budget = self._max_step_tokens
        while budget and (len(shares) < len(self._running) or self._admit()):
            sequence = self._running[len(shares)]
            count = min(len(sequence.tokens) - self._pool.leases[sequence].cached, budget)
            shares.append((sequence, count))
            budget -= count
        if not shares:
            return None
        shares.sort(key=lambda share: share[1] > 1)  # decodes lead a batch
        sequences = [sequence for sequence, _ in shares]
        spans = [self._advance(sequence, count) for sequence, count in shares]
        ends = (span.start + span.count for span in spans)
        due = [i for i, end in enumerate(ends) if end == len(sequences[i].tokens)]
        return Step(sequences, spans, due)

    def step_after(self, step: Step) -> Step | None:
        """The same decode once more, planned before `step`'s tokens are known, if nothing changes.

        A sequence that turns out to have stopped just wastes its row.
        """
        pool = self._pool
        if step.is_decode and all(
            sequence in pool.leases
            and (length := pool.leases[sequence].cached + 1) < sequence.limit
            and pool.reserve(sequence, length)
            for sequence in step.sequences
        ):
            return Step(step.sequences, [self._advance(s, 1) for s in step.sequences], step.due)
        return None

    def _advance(self, sequence: Sequence, count: int) -> Span:
        lease = self._pool.leases[sequence]
        span = Span(start=lease.cached, count=count, slot=lease.slot, pages=tuple(lease.pages))
        lease.cached += count
        lease.last_use = (threading.get_ident(), time.monotonic())
        return span

    def _grow(self, sequence: Sequence) -> None:
        """Make room for the newest token, preempting others or at last the sequence itself."""
        pool = self._pool
        while sequence in pool.leases and not pool.reserve(sequence, len(sequence.tokens)):
            if not self._evict_stranger():
                pool.release(next(s for s in reversed(self._running) if s in pool.leases))

    def _admit(self) -> bool:
        """Start the next waiting sequence, if its whole prompt fits and the others can grow."""
        while self._waiting:
            sequence = self._waiting[0]
            if self._pool.reserve(sequence, len(sequence.tokens), leave=len(self._running)):
                self._running.append(self._waiting.popleft())
                return True
            if not self._evict_stranger():
                break
        return False

    def _evict_stranger(self) -> bool:
        """Take the lease of another call's sequence: a stream that is not being read just now."""
        ours = set(self._running)
        for sequence, lease in self._pool.leases.items():
            thread, when = lease.last_use
            idle = thread == threading.get_ident() or time.monotonic() - when >= self._patience
            if idle and sequence not in ours:
                self._pool.release(sequence)
                return True
        return False
