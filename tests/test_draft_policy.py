"""How many drafts "auto" takes, on a simulated device and with simulated acceptance."""

import random

import pytest

import core
from core.engine.scheduler import Step
from core.engine.speculation.policy import policy_for
from core.ops import Span


def dense(drafts):
    """A step's time, as a share of a plain one's. Further rows are nearly free."""
    return 1 + 0.15 * bool(drafts) + 0.08 * drafts


def offloaded(drafts):
    """Every row has experts of its own to fetch."""
    return 1 + 0.9 * drafts


@pytest.fixture(scope="module")
def model(hybrid):
    return core.select_backends(hybrid, device="cpu", speculation="auto", max_batch=32).model


class Simulation:
    def __init__(self, model, sequences=1, noise=0.02):
        self.policy, self._rng = policy_for(model, 32), random.Random(0)
        self._sequences, self._noise = sequences, noise

    def run(self, steps, rate, cost):
        """Return the speed over plain decoding's, and each step's drafts."""
        tokens, seconds, counts, rng = 0, 0.0, [], self._rng
        for _ in range(steps):
            drafts = self.policy.choose([100] * self._sequences)
            accepted = [
                next((depth for depth in range(drafts) if rng.random() >= rate), drafts)
                for _ in range(self._sequences)
            ]
            spans = [Span(start=99, count=1 + drafts, slot=0)] * self._sequences
            hiccup = 20 * (rng.random() < self._noise)
            step = Step([], [spans], [], [], {}, [], drafts)
            self.policy.record_acceptance(drafts, accepted)
            self.policy.record_time(step, cost(drafts) + hiccup)
            tokens, seconds = tokens + 1 + sum(accepted) / len(accepted), seconds + cost(drafts)
            counts.append(drafts)
        return tokens / seconds, counts


def best_speed(rate, cost, counts):
    return max(sum(rate**depth for depth in range(1 + drafts)) / cost(drafts) for drafts in counts)


@pytest.mark.parametrize("cost", [dense, offloaded])
@pytest.mark.parametrize("rate", [0.0, 0.3, 0.6, 0.8, 1.0])
@pytest.mark.parametrize(("sequences", "counts"), [(1, (0, 1, 2, 3, 5, 7)), (32, (0, 1, 2, 3))])
def test_it_comes_close_to_the_best_fixed_number(model, sequences, counts, rate, cost):
    speed, taken = Simulation(model, sequences).run(1500, rate, cost)
    assert set(taken) <= set(counts)
    assert speed > (0.93 if rate else 0.98) * best_speed(rate, cost, counts)


def test_the_misses_of_offloaded_experts_stop_drafts_that_would_otherwise_pay(model):
    _, resident = Simulation(model).run(500, 0.6, dense)
    _, fetched = Simulation(model).run(500, 0.6, offloaded)
    assert sum(map(bool, resident[100:])) > 380
    assert sum(map(bool, fetched[100:])) < 20


def test_it_stops_when_nothing_is_accepted_and_begins_again_when_something_is(model):
    simulation = Simulation(model)
    simulation.run(300, 0.9, dense)
    assert sum(map(bool, simulation.run(300, 0.0, dense)[1][100:])) < 8
    assert sum(drafts >= 3 for drafts in simulation.run(300, 0.9, dense)[1][150:]) > 140


@pytest.mark.parametrize(("slow", "rate", "slope"), [(0, 0.15, 0.4), (2, 0.9, 0.1)])
def test_a_number_that_was_first_timed_in_a_slow_spell_is_timed_again(model, slow, rate, slope):
    simulation, slowdowns = Simulation(model), iter([2.0] * 6)  # `cost` is called twice a step.

    def cost(drafts):
        return 1 + slope * drafts

    simulation.run(600, rate, lambda n: cost(n) * (next(slowdowns, 1) if n == slow else 1))
    assert simulation.run(1000, rate, cost)[0] > 0.94 * best_speed(rate, cost, (0, 1, 2, 3, 5, 7))


def test_it_begins_again_where_only_several_drafts_pay_for_the_first(model):
    simulation = Simulation(model)
    for rate in (0.0, 0.95):
        speed, _ = simulation.run(1000, rate, lambda n: 1.9 + 0.1 * n if n else 1)
    assert speed > 2


def test_no_draft_goes_past_the_context(model):
    simulation = Simulation(model)
    simulation.run(100, 1.0, dense)
    rooms = range(1, 10)
    chosen = [simulation.policy.choose([model.max_context - room]) for room in rooms]
    assert chosen == [0, 1, 2, 3, 3, 5, 5, 7, 7]
