"""The scheduler and its cache manager as a state machine, with too few pages and slots."""

import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from core.engine.cache.groups import GIVEN_BACK
from core.engine.cache.manager import CacheLayout, CacheManager
from core.engine.sampling_params import SamplingParams
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence

PAGE, CONTEXT = 2, 24
WINDOWS = [(None,), (1,), (5,), (None, 4), (3, None, 8)]


def pool_sizes(window):
    """From the least with which one sequence can finish."""
    least = -(-((window or CONTEXT) - 1) // PAGE) + bool(window)
    return st.integers(least, 2 * least + 4 * bool(window))


LAYOUTS = st.sampled_from(WINDOWS).flatmap(
    lambda windows: st.builds(
        CacheLayout,
        sequences=st.integers(1, 4),
        pages=st.tuples(*map(pool_sizes, windows)),
        page_size=st.just(PAGE),
        windows=st.just(windows),
        is_recurrent=st.booleans(),
        snapshots=st.integers(0, 4),
        prefix_cache=st.sampled_from([True, True, False]),
    )
)
REQUESTS = st.tuples(
    st.integers(0, 9),  # whose tokens it begins with,
    st.integers(0, CONTEXT),  # and how many of them
    st.lists(st.integers(0, 2), min_size=1, max_size=10),
    st.integers(0, 7),  # new tokens
    st.sampled_from([None, None, None, "salt"]),
    st.sets(st.integers(0, CONTEXT), max_size=3),  # resume points
)


def sampled_after(tokens):
    return sum(tokens) % 3


class Scheduling(RuleBasedStateMachine):
    """It plays the engine, and notes which prefix each place of a page and each slot stands for."""

    @initialize(layout=LAYOUTS, beside_decodes=st.integers(4, 20), more=st.integers(0, 9))
    def start(self, layout, beside_decodes, more):
        self.layout, self.beside_decodes = layout, beside_decodes
        self.step_tokens = beside_decodes + more
        self.scheduler = Scheduler(CacheManager(layout), self.step_tokens, beside_decodes)
        self.unfinished, self.pending, self.texts, self.cells, self.states = [], None, [[]], {}, {}
        self.copies = Counter()

    @rule(requests=st.lists(REQUESTS, min_size=1, max_size=3))
    def add(self, requests):
        for whose, shared, own, new, salt, points in requests:
            prompt = (self.texts[-1 - whose % len(self.texts)][:shared] + own)[: CONTEXT - new]
            points = tuple(sorted(point for point in points if point < len(prompt)))
            params = SamplingParams(cache_salt=salt)
            sequence = Sequence(prompt, len(prompt) + new, params, resume_points=points)
            self.texts.append(sequence.tokens)
            self.unfinished.append(sequence)
            self.scheduler.add(sequence)

    @precondition(lambda self: self.unfinished)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self._finish(self.unfinished[which % len(self.unfinished)])

    @rule(ahead=st.lists(st.booleans(), min_size=1, max_size=12))
    def steps(self, ahead):
        for each in ahead:
            self._step(each)
            self.nothing_is_lost()

    @invariant()
    def nothing_is_lost(self):
        """All that no running sequence holds is available, whatever the prefix cache keeps."""
        scheduler, cache = self.scheduler, self.scheduler.cache
        tables = cache.block_tables.values()
        for index, group in enumerate(cache.groups):
            held = {page for table in tables for page in table.pages[index]} - {GIVEN_BACK}
            assert group.pool.available == self.layout.pages[index] - len(held)
            assert self.layout.prefix_cache or not group.pool.published
        assert cache.slots.available == cache.slots.size - len({table.slot for table in tables})
        assert len({table.sampler_row for table in tables}) == len(tables) <= self.layout.sequences
        assert set(cache.block_tables) == set(scheduler.running)
        in_flight = self.pending.sequences if self.pending else []
        queued = [*scheduler.running, *scheduler.waiting]
        assert queued == [s for s in self.unfinished if s in queued or s not in in_flight]

    def teardown(self):
        """The oldest gains a token in every step, so all end within the sum of their lengths."""
        if hasattr(self, "scheduler"):
            for _ in range(CONTEXT * len(self.unfinished) + 1):
                self._step(ahead=True)
            assert not self.unfinished
            assert not self.scheduler.cache.block_tables
            self.nothing_is_lost()

    def _step(self, ahead):
        if not ahead:
            self._read()
        replying = {sequence for sequence in self.scheduler.running if sequence.generated}
        step = self.scheduler.next_step(self.pending)
        self._read()
        self.pending = step
        assert not self.unfinished or self.unfinished[0] in step.sequences  # Nobody starves.
        if step is None:
            return
        budget = self.beside_decodes if replying.intersection(step.sequences) else self.step_tokens
        assert 0 < sum(span.count for span in step.spans) <= budget
        assert set(self.scheduler.running) <= set(step.sequences)
        self._copy(step.copies)
        self._run(step)

    def _copy(self, copies):
        for group, source, target in copies:
            self.copies[group] += 1
            if group is None:
                self.states[target] = self.states[source]
            else:
                for i in range(PAGE):
                    self.cells[group, target, i] = self.cells.get((group, source, i))

    def _run(self, step):
        """A step's sequences run in any order, so none may read or write what another writes."""
        read, written = set(), {}
        for group, spans in enumerate(step.group_spans):
            window = self.layout.windows[group] or CONTEXT
            for sequence, span in zip(step.sequences, spans, strict=True):
                oldest, end = max(0, span.start + 1 - window), span.start + span.count
                assert set(span.pages[: max(0, oldest // PAGE - 1)]) <= {GIVEN_BACK}
                assert window == CONTEXT or len(span.pages) == -(-end // PAGE)
                for i in range(oldest, end):
                    cell, prefix = (group, span.pages[i // PAGE], i % PAGE), named(sequence, i + 1)
                    if i < span.start:
                        assert self.cells[cell] == prefix
                        read.add(cell)
                    else:
                        assert written.setdefault(cell, prefix) is prefix
        assert not read & written.keys()
        self.cells |= written
        assert len({span.slot for span in step.spans}) == len(step.spans)
        for sequence, span in zip(step.sequences, step.spans, strict=True):
            if self.layout.is_recurrent and span.start:
                assert self.states[span.slot] == named(sequence, span.start)
            self.states[span.slot] = named(sequence, span.start + span.count)

    def _read(self):
        step, self.pending = self.pending, None
        for sequence, span in zip(step.sequences, step.spans, strict=True) if step else ():
            if sequence in self.unfinished:
                sequence.tokens += [sampled_after(sequence.tokens)] * (sequence in step.sampled)
                is_full = sequence.generated and len(sequence.tokens) == sequence.limit
                if is_full or span.start + span.count == sequence.limit:
                    self._finish(sequence)

    def _finish(self, sequence):
        self.unfinished.remove(sequence)
        self.scheduler.remove(sequence)


def named(sequence, count):
    return sequence.params.cache_salt, *sequence.tokens[:count]


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=100, deadline=None, derandomize=True)


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_long_walk_through_many_hits(windows, is_recurrent):
    """Hypothesis keeps its runs short, so few of them come to resume at the end of a reply."""
    pages = (17,) * len(windows)
    machine = walk(0, 2000, pages=pages, windows=windows, is_recurrent=is_recurrent)
    assert machine.scheduler.cached_tokens > 1000
    assert machine.scheduler.preemptions or None not in windows
    assert not is_recurrent or min(machine.copies[None], machine.copies[0]) > 10


@pytest.mark.parametrize("pages", [(12, 40, 40), (40, 5, 40), (40, 40, 2), (13, 7, 4)], ids=str)
@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_every_request_ends_whichever_group_runs_out(pages, is_recurrent, prefix_cache):
    kinds = {"is_recurrent": is_recurrent, "prefix_cache": prefix_cache}
    for seed in range(3):
        walk(seed, 150, pages=pages, windows=(None, 8, 3), **kinds)


@pytest.mark.parametrize("pages", [(12, 40), (40, 7)], ids=str)
def test_either_group_alone_causes_preemptions(pages):
    assert walk(0, 300, pages=pages, windows=(None, 8)).scheduler.preemptions


def walk(seed, rounds, prefix_cache=True, **layout):
    rng, machine = random.Random(seed), Scheduling()
    sizes = {"sequences": 3, "page_size": PAGE, "snapshots": 2}
    machine.start(CacheLayout(**sizes, **layout, prefix_cache=prefix_cache), 5, 4)
    for _ in range(rounds):
        own, points = rng.choices(range(3), k=rng.randint(1, 4)), {rng.randrange(CONTEXT)}
        shared = rng.choice([rng.randrange(CONTEXT), 3, CONTEXT])
        machine.add([(rng.randrange(3), shared, own, rng.randrange(8), None, points)])
        machine.steps([rng.random() < 0.8] * rng.choice([0, 2, 9]))
        if len(machine.unfinished) > 3:
            machine.abort(rng.randrange(9))
    machine.teardown()
    return machine
