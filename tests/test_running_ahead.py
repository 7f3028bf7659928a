"""The engine on a toy network, whose next token depends on all that its pages and slot hold."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import core
from core.engine.cache.manager import CacheLayout, CacheManager
from core.engine.runner import PendingStep, Runner
from core.engine.sampling_params import SamplingParams
from core.engine.scheduler import Scheduler
from core.engine.sequence import Sequence

VOCABULARY, PAGE, CONTEXT = 11, 2, 16

REQUESTS = st.lists(
    st.tuples(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=8), st.integers(1, 8)),
    min_size=1,
    max_size=6,
)
"""Prompts, and how many tokens to add."""

STOPS = st.frozensets(st.integers(0, VOCABULARY - 1), max_size=3)
LIMITS = st.tuples(st.integers(1, 4), st.integers(CONTEXT // PAGE, 14), st.integers(1, 20))
"""Slots, pages and tokens in a step."""


def token_after(tokens):
    return hash(tuple(tokens)) % VOCABULARY


class Toy:
    draft_head = None

    def __init__(self):
        self.cells, self.states, self.caches = {}, {}, self

    def copy(self, copies):
        for group, source, target in copies:
            if group is None:
                self.states[target] = self.states[source]
            else:
                self.cells |= {(target, i): self.cells.get((source, i)) for i in range(PAGE)}

    def __call__(self, tokens, batches):
        logits = torch.zeros(len(tokens), VOCABULARY)
        for span, rows in batches[0].real_spans():
            cells = [(span.pages[i // PAGE], i % PAGE) for i in range(span.start + span.count)]
            new = tokens[rows].tolist()
            self.cells |= zip(cells[span.start :], new, strict=True)
            self.states[span.slot] = (self.states[span.slot] if span.start else []) + new
            assert self.states[span.slot] == [self.cells[cell] for cell in cells]
            logits[rows.stop - 1, token_after(self.states[span.slot])] = 2
        return logits

    def logits(self, hidden):
        return hidden


@pytest.fixture(scope="module")
def toy_engine(hybrid):
    with core.LLM(hybrid, device="cpu") as llm:
        engine = llm._loop.engine

        def reset(slots, pages, step_tokens, runs_ahead=True, **caching):
            layout = CacheLayout(sequences=slots, pages=(pages,), page_size=PAGE, **caching)
            engine.scheduler = Scheduler(CacheManager(layout), step_tokens)
            engine.runs_ahead = runs_ahead
            engine._runner._network = engine._runner._prefill = Toy()
            return engine

        yield reset


def sequences_for(requests, stops=None, **keywords):
    params = SamplingParams(stop_token_ids=stops, **keywords)
    return [Sequence(list(prompt), len(prompt) + new, params, new) for prompt, new in requests]


def outcome(sequences):
    return [(sequence.tokens, sequence.finish_reason) for sequence in sequences]


def greedy_outcome(requests, stops):
    def alone(tokens, new):
        for _ in range(new):
            tokens = [*tokens, token_after(tokens)]
            if tokens[-1] in stops:
                return tokens, "stop"
        return tokens, "length"

    return [alone(*request) for request in requests]


@settings(deadline=None, max_examples=150, derandomize=True)
@given(REQUESTS, STOPS, LIMITS, st.sampled_from([{}, {"temperature": 1, "frequency_penalty": 1}]))
def test_running_ahead_changes_no_token_and_only_stops_change_a_step(
    toy_engine, requests, stops, limits, keywords
):
    def run(runs_ahead):
        engine, sequences = (
            toy_engine(*limits, runs_ahead),
            sequences_for(requests, stops, **keywords),
        )
        steps = [(step.spans, step.sample_indices) for step in engine.generate(sequences)]
        assert not engine.scheduler.cache.block_tables
        return outcome(sequences), steps

    (plain, plain_steps), (ahead, ahead_steps) = run(False), run(True)
    assert ahead == plain
    assert keywords or ahead == greedy_outcome(requests, stops)
    assert stops or ahead_steps == plain_steps


@settings(deadline=None, max_examples=150, derandomize=True)
@given(REQUESTS, STOPS, LIMITS, st.randoms(use_true_random=True))
def test_sequences_may_join_or_be_cancelled_with_a_step_in_flight(
    toy_engine, requests, stops, limits, random
):
    engine, sequences = toy_engine(*limits), sequences_for(requests, stops)
    for count, sequence in enumerate(sequences, start=1):
        engine.add(sequence)
        for _ in range(random.randrange(4)):
            engine.step()
        if random.random() < 0.3:
            engine.cancel(random.choice(sequences[:count]))
    list(engine.generate([]))
    for found, (tokens, reason) in zip(sequences, greedy_outcome(requests, stops), strict=True):
        if found.finish_reason == "cancelled":
            assert found.tokens == tokens[: len(found.tokens)] != tokens
        else:
            assert (found.tokens, found.finish_reason) == (tokens, reason)
    assert not engine.scheduler.cache.block_tables


@settings(deadline=None, max_examples=150, derandomize=True)
@given(STOPS, LIMITS, st.integers(0, 3), st.randoms(use_true_random=True))
def test_a_snapshot_is_labelled_by_what_its_slot_has_consumed(
    toy_engine, stops, limits, snapshots, random
):
    """Running ahead, a slot is past what the host has read, most of all when a reply stops."""
    engine = toy_engine(*limits, is_recurrent=True, prefix_cache=True, snapshots=snapshots)
    sequences, requests = [Sequence([1] * 5, 5)], []
    for _ in range(8):
        earlier = random.choice(sequences).tokens[: random.choice([7, 11, 11])]
        requests.append(([*earlier, random.randrange(2)], random.randint(1, 4)))
        sequences += sequences_for(requests[-1:], stops)
        engine.add(sequences[-1])
        for _ in range(random.randrange(8)):
            engine.step()
    list(engine.generate([]))
    assert outcome(sequences[1:]) == greedy_outcome(requests, stops)


@pytest.fixture
def events(monkeypatch):
    """A ^ for every launch, and a v for every landing."""
    events, launch, read = [], Runner.forward, PendingStep.read
    monkeypatch.setattr(Runner, "forward", lambda *a: events.append("^") or launch(*a))
    monkeypatch.setattr(PendingStep, "read", lambda step: events.append("v") or read(step))
    return events


def test_every_step_is_launched_before_the_last_one_lands(toy_engine, events):
    sequences = sequences_for([([1] * 8, 8), ([2] * 7, 1), ([3], 8), ([4] * 8, 5), ([5, 6], 2)])
    steps = list(toy_engine(2, 8, 5).generate(sequences))
    assert "".join(events) == "^" + "^v" * (len(steps) - 1) + "v"


def test_no_launch_holds_up_a_lone_first_token(toy_engine, events):
    for step in toy_engine(2, 8, 5).generate(sequences_for([([1] * 8, 3)])):
        events.append(" token " if step.sample_indices else " ")
    assert "".join(events) == "^^v v token ^^v token v token "


def test_a_sequence_preempted_with_its_stop_token_in_flight_is_not_started_again(toy_engine):
    requests = [([1] * 8, 8), ([2] * 6, 8)]  # both need a page to go on, and one is free
    stops = frozenset([token_after([2] * 6)])
    engine, sequences = toy_engine(2, 8, 20), sequences_for(requests, stops)
    first, *later = engine.generate(sequences)
    assert first.sequences == sequences
    assert {sequence for step in later for sequence in step.sequences} == {sequences[0]}
    assert outcome(sequences) == greedy_outcome(requests, stops)
    assert not engine.scheduler.cache.block_tables
