"""Continuous batching: which sequences run in the next step, and with how many tokens.

The scheduler has no thread, lock or clock. The same calls always give the same steps, which is what
keeps several ranks together.
"""

from collections import OrderedDict
from collections.abc import Callable

import attrs

from core.engine.cache.manager import CacheManager, Copy
from core.engine.sequence import Sequence
from core.ops import Span

ChooseDrafts = Callable[[list[int]], int]
"""The most tokens that each sequence of a step may have -> how many drafts all of them get."""


@attrs.frozen
class Step:
    sequences: list[Sequence]
    group_spans: list[list[Span]]
    """For each KV group, a span for each sequence. The groups differ only in their pages."""

    sampler_rows: list[int]
    sample_indices: list[int]
    """The indices of the sequences that reach their last token, so that their next is sampled."""

    placeholders: dict[int, int]
    """For each of `tokens()` that is still pending, its index in the last step's samples."""

    copies: list[Copy]
    """What moves within the caches before the forward pass."""

    drafts: int = 0
    """How many drafts follow each sequence's newest token. All of these rows are sampled.

    If the step before had drafts too and is unread, the spans start too early by those it accepts.
    """

    @property
    def spans(self) -> list[Span]:
        return self.group_spans[0]

    @property
    def is_decode(self) -> bool:
        """Whether each sequence has one row, which is sampled."""
        all_sampled = len(self.sample_indices) == len(self.spans)
        return all_sampled and all(span.count == 1 for span in self.spans)

    @property
    def has_prompts(self) -> bool:
        return not (self.drafts or self.is_decode)

    @property
    def sampled(self) -> list[Sequence]:
        return [self.sequences[index] for index in self.sample_indices]

    def tokens(self, ahead: int = 0) -> list[int]:
        """Return the token of each row but the drafts, or one `ahead` of it. If unknown, 0."""
        tokens: list[int] = []
        for sequence, span in zip(self.sequences, self.spans, strict=True):
            first, count = span.start + ahead, span.count - self.drafts
            known = sequence.tokens[first : first + count]
            tokens += known + [0] * (count - len(known))
        return tokens


class Scheduler:
    """First come, first served. Every pool has room for one sequence, so the oldest advances."""

    def __init__(
        self,
        cache: CacheManager,
        step_tokens: int,
        beside_decodes: int | None = None,
        choose_drafts: ChooseDrafts | None = None,
    ) -> None:
        """A step has up to `step_tokens`, or up to `beside_decodes` while a reply is under way."""
        self.cache, self._choose_drafts = cache, choose_drafts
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

    def cancel(self, sequence: Sequence, pending: Step | None) -> None:
        """Remove a sequence whose state may yet take in any of the pending step's drafts."""
        self.accept(sequence, pending.drafts if pending else 0)  # So that state is no snapshot.
        self.remove(sequence)

    def accept(self, sequence: Sequence, drafts: int) -> None:
        """Count so many of a step's drafts as computed."""
        if table := self.cache.block_tables.get(sequence):
            table.computed_tokens += drafts

    def clear(self) -> None:
        """Forget every sequence and prefix, whatever state an exception has left things in."""
        self.waiting, self.running, self._pending = OrderedDict(), [], {}
        self.cache.clear()

    def next_step(self, pending: Step | None = None) -> Step | None:
        """Plan the next step, or return None if there is nothing to run. It must then be launched.

        The tokens of the `pending` step are counted without being known. If one of them turns out
        to stop its sequence, that sequence's share of this step is wasted. If it has drafts, None
        can also mean that the next step cannot be planned until that one has been read.
        """
        self._pending = {s: place for place, s in enumerate(pending.sampled if pending else ())}
        if pending and pending.drafts:
            return self._repeat(pending)
        for sequence in self._pending:
            if self._length(sequence) >= sequence.limit:
                self.remove(sequence)
        for sequence in self.running:
            self.cache.commit(sequence)
        for sequence in self.running:  # The oldest go first, and preempt from the list's end.
            self._grow(sequence)

        budget, running = self._budget(), len(self.running)
        scheduled: list[tuple[Sequence, int]] = []
        while budget > 0 and (len(scheduled) < len(self.running) or self._admit(budget)):
            sequence = self.running[len(scheduled)]
            younger = len(self.running) - len(scheduled) - 1  # Each of them is left a row.
            if (count := min(self._wanted(sequence), budget - younger)) > 1:
                count = self.cache.fit_chunk(sequence, count)
            scheduled.append((sequence, count))
            budget -= count
        scheduled.sort(key=lambda item: item[1] > 1)  # Decodes come first in a batch.
        if not scheduled:
            return None
        # Drafters start from what they have seen of a sequence, so it must have run before.
        return self._step(scheduled, self._fit_drafts() if len(scheduled) == running else 0)

    def _repeat(self, pending: Step) -> Step | None:
        """Give the same sequences drafts again, unless one has to leave or another can join."""
        is_ending = any(self._length(sequence) >= sequence.limit for sequence in self.running)
        if is_ending or self.running != pending.sequences:
            return None
        for sequence in self.running:
            self.cache.commit(sequence)
        if first := next(iter(self.waiting), None):
            others = len(self.running)
            budget = self._budget() - others
            if budget > 0 and self.cache.find_room(first, len(first.tokens), budget, leave=others):
                return None
        drafts = self._fit_drafts(unread=pending.drafts)
        return self._step([(sequence, 1) for sequence in self.running], drafts) if drafts else None

    def _fit_drafts(self, unread: int = 0) -> int:
        """Choose the number of drafts, and find their pages. Nothing is preempted for them.

        Each sequence may turn out to have up to `unread` more tokens than are counted.
        """
        if not (self._choose_drafts and all(map(self._is_decoding, self.running))):
            return 0
        drafts = self._choose_drafts([self._length(each) + unread for each in self.running])
        rows = unread + 1 + drafts
        return drafts if drafts and all(self.cache.fit_drafts(s, rows) for s in self.running) else 0

    def _is_decoding(self, sequence: Sequence) -> bool:
        length, table = self._length(sequence), self.cache.block_tables[sequence]
        is_caught_up = table.computed_tokens == length - 1 and not table.next_snapshots
        return is_caught_up and length > sequence.prompt_length

    def _budget(self) -> int:
        is_replying = any(self._length(s) > s.prompt_length for s in self.running)
        return self._beside_decodes if is_replying else self._step_tokens

    def _length(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + (sequence in self._pending)

    def _wanted(self, sequence: Sequence) -> int:
        """How many tokens it could run now. A slot can be copied only between two steps."""
        table = self.cache.block_tables[sequence]
        return min([self._length(sequence), *table.next_snapshots]) - table.computed_tokens

    def _step(self, scheduled: list[tuple[Sequence, int]], drafts: int) -> Step:
        copies, self.cache.copies = self.cache.copies, []
        step, rows = Step([], [[] for _ in self.cache.groups], [], [], {}, copies, drafts), 0
        for index, (sequence, count) in enumerate(scheduled):
            table = self.cache.block_tables[sequence]
            step.sequences.append(sequence)
            step.sampler_rows.append(table.sampler_row)
            start, slot = table.computed_tokens, table.slot
            for spans, pages in zip(step.group_spans, table.pages, strict=True):
                spans.append(Span(start=start, count=count + drafts, slot=slot, pages=pages[:]))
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
        if self.cache.grow(sequence, self._length(sequence)):
            return
        for other in self.running:  # Drafts may have left them pages that they have no need of.
            self.cache.shrink(other, self._length(other))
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
