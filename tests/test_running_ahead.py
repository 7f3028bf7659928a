"""The engine on a toy network, whose next token depends on all that its pages and slot hold."""

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import core
from core.engine.pool import CachePool, Sequence
from core.engine.runner import PendingStep, Runner
from core.engine.sampling import Sampling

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
    def __init__(self):
        self.cells, self.states = {}, {}

    def __call__(self, tokens, batch):
        logits = torch.zeros(len(tokens), VOCABULARY)
        for span, rows in batch.real_spans():
            cells = [(span.pages[i // PAGE], i % PAGE) for i in range(span.start + span.count)]
            new = tokens[rows].tolist()
            self.cells |= zip(cells[span.start :], new, strict=True)
            self.states[span.slot] = (self.states[span.slot] if span.start else []) + new
            assert self.states[span.slot] == [self.cells[cell] for cell in cells]
            logits[rows.stop - 1, token_after(self.states[span.slot])] = 2
        return logits

    def head(self, hidden):
        return hidden


@pytest.fixture(scope="module")
def toy_engine(hybrid):
    with core.LLM(hybrid, device="cpu") as llm:
        engine = llm._engine

        def reset(slots, pages, step_tokens, runs_ahead=True):
            engine.pool, engine.runs_ahead = CachePool(slots, pages, PAGE), runs_ahead
            engine._model = attrs.evolve(engine._model, max_step_tokens=step_tokens)
            engine._runner._network = engine._runner._prefill = Toy()
            return engine

        yield reset


def sequences_for(requests):
    return [Sequence(list(prompt), len(prompt) + new, seed=new) for prompt, new in requests]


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


@settings(deadline=None, max_examples=300)
@given(REQUESTS, STOPS, LIMITS, st.sampled_from([0, 1]))
def test_running_ahead_changes_no_token_and_only_stops_change_a_step(
    toy_engine, requests, stops, limits, temperature
):
    def run(runs_ahead):
        engine, sequences = toy_engine(*limits, runs_ahead), sequences_for(requests)
        sampling = Sampling(temperature=temperature, stop_tokens=stops)
        steps = [(step.spans, step.sample_indices) for step in engine.generate(sequences, sampling)]
        assert not engine.pool.block_tables
        return outcome(sequences), steps

    (plain, plain_steps), (ahead, ahead_steps) = run(False), run(True)
    assert ahead == plain
    assert temperature or ahead == greedy_outcome(requests, stops)
    assert stops or ahead_steps == plain_steps


@settings(deadline=None, max_examples=300)
@given(st.lists(REQUESTS, min_size=2, max_size=3), STOPS, LIMITS, st.randoms(use_true_random=True))
def test_calls_may_pause_or_be_abandoned_with_a_step_in_flight(
    toy_engine, calls, stops, limits, random
):
    engine, going = toy_engine(*limits), []
    for requests in calls:
        sequences = sequences_for(requests)
        going.append((requests, sequences, engine.generate(sequences, Sampling(stop_tokens=stops))))
    while going:
        requests, sequences, steps = going[index := random.randrange(len(going))]
        if random.random() < 0.02:
            steps.close()
            del going[index]
        elif next(steps, None) is None:
            assert outcome(sequences) == greedy_outcome(requests, stops)
            del going[index]
    engine.run_locked(lambda runner: None)
    assert (len(engine.pool.free_slots), len(engine.pool.free_pages)) == limits[:2]


@pytest.fixture
def events(monkeypatch):
    """A ^ for every launch, and a v for every landing."""
    events, launch, read = [], Runner.launch, PendingStep.read_tokens
    monkeypatch.setattr(Runner, "launch", lambda *a: events.append("^") or launch(*a))
    monkeypatch.setattr(PendingStep, "read_tokens", lambda step: events.append("v") or read(step))
    return events


def test_every_step_is_launched_before_the_last_one_lands(toy_engine, events):
    sequences = sequences_for([([1] * 8, 8), ([2] * 7, 1), ([3], 8), ([4] * 8, 5), ([5, 6], 2)])
    steps = list(toy_engine(2, 8, 5).generate(sequences, Sampling()))
    assert "".join(events) == "^" + "^v" * (len(steps) - 1) + "v"


def test_no_launch_holds_up_a_lone_first_token(toy_engine, events):
    for step in toy_engine(2, 8, 5).generate(sequences_for([([1] * 8, 3)]), Sampling()):
        events.append(" token " if step.sample_indices else " ")
    assert "".join(events) == "^^v v token ^^v token v token "


def test_a_sequence_preempted_with_its_stop_token_in_flight_is_not_started_again(toy_engine):
    requests = [([1] * 8, 8), ([2] * 6, 8)]  # both need a page to go on, and one is free
    stops = frozenset([token_after([2] * 6)])
    engine, sequences = toy_engine(2, 8, 20), sequences_for(requests)
    first, *later = engine.generate(sequences, Sampling(stop_tokens=stops))
    assert first.sequences == sequences
    assert {sequence for step in later for sequence in step.sequences} == {sequences[0]}
    assert outcome(sequences) == greedy_outcome(requests, stops)
    assert not engine.pool.block_tables
