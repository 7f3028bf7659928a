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

    carried: dict[int, int]
    """Rows whose token the host has not read yet, and its place among the last step's samples."""

    @property
    def is_decode(self) -> bool:
        return len(self.due) == len(self.spans) and all(span.count == 1 for span in self.spans)

    def tokens(self) -> list[int]:
        """One for each row, and 0 for a carried one."""
        tokens: list[int] = []
        for sequence, span in zip(self.sequences, self.spans, strict=True):
            known = sequence.tokens[span.start : span.start + span.count]
            tokens += known + [0] * (span.count - len(known))
        return tokens


class Scheduler:
    """First come, first served. The pool holds a full context, so the oldest always gets on."""

    def __init__(
        self, pool: Pool, sequences: Iterable[Sequence], max_step_tokens: int, patience: float = 0
    ) -> None:
        """It takes no lease that another thread has used in the last `patience` seconds."""
        self._pool, self._max_step_tokens, self._patience = pool, max_step_tokens, patience
        self._waiting = deque(sequences)
        self._running: list[Sequence] = []  # oldest first
        self._unread: dict[Sequence, int] = {}  # those with a token under way, and its place

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def next_step(self, in_flight: Step | None = None) -> Step | None:
        """None once every sequence has finished, or while all wait for another thread's.

        The tokens of a step `in_flight` are counted without being known. If one of them turns
        out to stop its sequence, that sequence's share of this step is wasted.
        """
        due = [in_flight.sequences[index] for index in in_flight.due] if in_flight else []
        self._unread = {sequence: place for place, sequence in enumerate(due)}
        for sequence in filter(self._is_over, due):  # the device runs steps in order
            self._pool.release(sequence)
        self._running = [sequence for sequence in self._running if not self._is_over(sequence)]

        for sequence in self._running:  # the oldest first, so that they take from the youngest
            self._grow(sequence)
        self._waiting.extendleft(s for s in reversed(self._running) if s not in self._pool.leases)
        self._running = [s for s in self._running if s in self._pool.leases]

        # Only the youngest can be part-way through its prompt, so every decode finds room.
        shares: list[tuple[Sequence, int]] = []
        budget = self._max_step_tokens
        while budget and (len(shares) < len(self._running) or self._admit()):
            sequence = self._running[len(shares)]
            count = min(self._length(sequence) - self._pool.leases[sequence].cached, budget)
            shares.append((sequence, count))
            budget -= count
        shares.sort(key=lambda share: share[1] > 1)  # decodes lead a batch
        return self._step(shares) if shares else None

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + (sequence in self._unread)

    def _is_over(self, sequence: Sequence) -> bool:
        """Whether it has finished, or will have once its token under way is read."""
        ends_in_flight = sequence in self._unread and self._length(sequence) == sequence.limit
        return ends_in_flight or sequence.finish_reason is not None

    def _step(self, shares: list[tuple[Sequence, int]]) -> Step:
        step, rows = Step(sequences=[], spans=[], due=[], carried={}), 0
        for index, (sequence, count) in enumerate(shares):
            step.sequences.append(sequence)
            step.spans.append(span := self._advance(sequence, count))
            rows += count
            if span.start + count == self._length(sequence):
                step.due.append(index)
                if sequence in self._unread:
                    step.carried[rows - 1] = self._unread[sequence]
        return step

    def _advance(self, sequence: Sequence, count: int) -> Span:
        lease = self._pool.leases[sequence]
        span = Span(start=lease.cached, count=count, slot=lease.slot, pages=tuple(lease.pages))
        lease.cached += count
        lease.last_use = (threading.get_ident(), time.monotonic())
        return span

    def _grow(self, sequence: Sequence) -> None:
        """Make room for the newest token, preempting others or at last the sequence itself."""
        pool = self._pool
        while sequence in pool.leases and not pool.reserve(sequence, self._length(sequence)):
            if not self._evict_stranger():
                pool.release(next(s for s in reversed(self._running) if s in pool.leases))

    def _admit(self) -> bool:
        """Start the next waiting sequence, if its whole prompt fits and the others can grow."""
        while self._waiting:
            sequence = self._waiting[0]
            if sequence.finish_reason:  # it was preempted with its stop token under way
                self._waiting.popleft()
            elif self._pool.reserve(sequence, self._length(sequence), leave=len(self._running)):
                self._running.append(self._waiting.popleft())
                return True
            elif not self._evict_stranger():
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
