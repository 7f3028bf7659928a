"""The scheduler as a state machine, with too few pages and slots."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from core.engine.pool import CachePool
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence

PAGE, CONTEXT = 2, 16


class Scheduling(RuleBasedStateMachine):
    """It plays the engine, and notes whose token each place of a page and each slot holds."""

    @initialize(slots=st.integers(1, 4), spare=st.integers(0, 4), step_tokens=st.integers(4, 20))
    def start(self, slots, spare, step_tokens):
        self.slots, self.pages, self.step_tokens = slots, CONTEXT // PAGE + spare, step_tokens
        self.scheduler = Scheduler(CachePool(slots, self.pages, PAGE), step_tokens)
        self.unfinished, self.pending, self.cells, self.states = [], None, {}, {}

    @rule(sizes=st.lists(st.tuples(st.integers(1, 8), st.integers(0, 8)), min_size=1, max_size=3))
    def add(self, sizes):
        for prompt, new in sizes:
            self.unfinished.append(sequence := Sequence([0] * prompt, prompt + new))
            self.scheduler.add(sequence)

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self._finish(self.unfinished[which % len(self.unfinished)])

    @rule(ahead=st.lists(st.booleans(), min_size=1, max_size=4))
    def steps(self, ahead):
        for each in ahead:
            self._step(each)
            self.nothing_is_lost_or_shared()

    @invariant()
    def nothing_is_lost_or_shared(self):
        scheduler, pool = self.scheduler, self.scheduler.pool
        tables = pool.block_tables.values()
        held = [page for table in tables for page in table.pages]
        assert sorted(held + pool.free_pages) == list(range(self.pages))
        assert sorted([table.slot for table in tables] + pool.free_slots) == list(range(self.slots))
        assert set(pool.block_tables) == set(scheduler.running)
        in_flight = self.pending.sequences if self.pending else []
        queued = [*scheduler.running, *scheduler.waiting]
        assert queued == [s for s in self.unfinished if s in queued or s not in in_flight]

    def teardown(self):
        """The oldest gains a token in every step, so all end within the sum of their lengths."""
        if hasattr(self, "scheduler"):
            for _ in range(CONTEXT * len(self.unfinished) + 1):
                self._step(ahead=True)
            assert not self.unfinished
            assert not self.scheduler.pool.block_tables
            self.nothing_is_lost_or_shared()

    def _step(self, ahead):
        if not ahead:
            self._read()
        step = self.scheduler.next_step(self.pending)
        self._read()
        self.pending = step
        assert not self.unfinished or self.unfinished[0] in step.sequences  # Nobody starves.
        if step is None:
            return
        assert sum(span.count for span in step.spans) <= self.step_tokens
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            cells = [(span.pages[i // PAGE], i % PAGE) for i in range(span.start + span.count)]
            assert all(self.cells[cells[i]] == (sequence, i) for i in range(span.start))
            assert not span.start or self.states[span.slot] == (sequence, span.start)
            self.cells |= {cell: (sequence, i) for i, cell in enumerate(cells)}
            self.states[span.slot] = (sequence, len(cells))

    def _read(self):
        step, self.pending = self.pending, None
        for sequence, span in zip(step.sequences, step.spans, strict=True) if step else ():
            if sequence in self.unfinished:
                sequence.tokens += [0] * (sequence in step.sampled)
                is_full = sequence.generated and len(sequence.tokens) == sequence.limit
                if is_full or span.start + span.count == sequence.limit:
                    self._finish(sequence)

    def _finish(self, sequence):
        self.unfinished.remove(sequence)
        self.scheduler.remove(sequence)


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, deadline=None, derandomize=True)
