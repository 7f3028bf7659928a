"""How many drafts each sequence of a step gets. Like the scheduler, it has no clock of its own."""

import bisect
import statistics
from collections import defaultdict, deque
from itertools import pairwise

from core.engine.scheduler import Step
from core.models.layers import Model
from core.planning.graphs import decode_sizes, verify_shapes

_FADING = 0.97
"""What remains, after each step, of the weight of the drafts that came before it."""

_PRIOR_DRAFTS = 3
"""Until a depth has been tried more often than this, the rate of the one before it counts more."""

_LEAST_SAMPLES, _MOST_SAMPLES = 3, 7
_RETIMING_STEPS = 8192  # Clocks, other programs and the experts in use all change.
_SHORT_CONTEXTS = 4096  # With fewer tokens in all, reading the KV cache takes no time to speak of.

_LEAST_EXTRA_COST = 0.03
"""More drafts are taken to cost at least this share more, whatever noisy timings say."""

_PROBING_SHARES = {"mtp": 0.005, "ngram": 0.015}
"""While drafts do not pay, this share of the time goes to trying whether they would again.

Lookup costs nothing in between, and its luck turns whenever a reply begins to quote.
"""

_SWITCHING_COST = 0.25
"""What a return to plain steps costs, in such steps. The device waits, and state is committed."""


class FixedPolicy:
    """Takes the most drafts that fit."""

    def __init__(self, model: Model, max_batch: int) -> None:
        self._sizes, self._max_context = decode_sizes(max_batch), model.max_context
        self._shapes = verify_shapes(model, max_batch)

    def choose(self, lengths: list[int]) -> int:
        """Return the number of drafts for a step whose sequences have up to so many tokens."""
        return self._possible(lengths)[-1]

    def _possible(self, lengths: list[int]) -> list[int]:
        """The numbers for which there is a graph, and room in the context. The first is 0."""
        size, room = self._size_for(len(lengths)), self._max_context - max(lengths)
        return [0, *(drafts for each, drafts in self._shapes if each == size and drafts < room)]

    def _size_for(self, sequences: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, sequences)]


class AdaptivePolicy(FixedPolicy):
    """Takes the number that promises the most tokens a second, which may be none.

    It goes by the acceptance of recent drafts, and by how long recent steps of the same kind took.
    So whatever makes a draft dear is counted, from a slow CPU to the misses of offloaded experts.
    """

    def __init__(self, model: Model, max_batch: int) -> None:
        super().__init__(model, max_batch)
        assert model.speculation
        self._probing_share = _PROBING_SHARES[model.speculation.drafter]
        self._acceptance = _Acceptance(model.speculation.counts[-1])
        self._seconds: dict[tuple[int, ...], deque[float]] = defaultdict(
            lambda: deque(maxlen=_MOST_SAMPLES)
        )
        self._steps = self._plain_steps = 0

    def choose(self, lengths: list[int]) -> int:
        costs, tokens = self._costs(lengths), self._acceptance.expected_tokens()
        best = max(costs, key=lambda drafts: tokens[drafts] / costs[drafts])
        if not best and len(costs) > 1:
            fewest = sorted(costs)[1]
            loss = costs[fewest] / costs[0] - 1 + _SWITCHING_COST
            best = fewest if self._plain_steps * self._probing_share >= loss else 0
        self._plain_steps = 0 if best else self._plain_steps + 1
        return best

    def record_acceptance(self, drafts: int, accepted: list[int]) -> None:
        """Learn from a step without prompts. Each unfinished sequence has accepted so many."""
        self._acceptance.record(drafts, accepted)

    def record_time(self, step: Step, seconds: float) -> None:
        self._steps += 1
        if self._steps % _RETIMING_STEPS == 0:
            self._seconds.clear()
        kind = self._kind([span.start + 1 for span in step.spans])
        self._seconds[*kind, step.drafts].append(seconds)

    def _costs(self, lengths: list[int]) -> dict[int, float]:
        """The time of a step by its drafts, up to the first number that has yet to be timed.

        That one is given the least that it could cost, so it is tried if it could pay at all.
        """
        kind, costs, previous = self._kind(lengths), {}, 1.0
        for drafts in self._possible(lengths):
            if len(samples := self._seconds[*kind, drafts]) < _LEAST_SAMPLES:
                costs[drafts] = previous * (1 + _LEAST_EXTRA_COST)
                break
            costs[drafts] = previous = statistics.median_low(samples)
        for more, fewer in pairwise(reversed(costs)):
            costs[fewer] = min(costs[fewer], costs[more] / (1 + _LEAST_EXTRA_COST))
        return costs

    def _kind(self, lengths: list[int]) -> tuple[int, int]:
        """Steps of one kind take about as long: their size and their contexts' sum are alike."""
        return self._size_for(len(lengths)), (sum(lengths) // _SHORT_CONTEXTS).bit_length()


def policy_for(model: Model, max_batch: int) -> FixedPolicy | None:
    if model.speculation is None:
        return None
    return (AdaptivePolicy if model.speculation.is_adaptive else FixedPolicy)(model, max_batch)


class _Acceptance:
    """For each depth, how often a draft was accepted when all those before it were."""

    def __init__(self, depths: int) -> None:
        self._tried, self._accepted = [0.0] * depths, [0.0] * depths
        self._tried[0] = self._accepted[0] = _PRIOR_DRAFTS  # Begin with hope, which soon fades.

    def record(self, drafts: int, accepted: list[int]) -> None:
        self._tried = [_FADING * weight for weight in self._tried]
        self._accepted = [_FADING * weight for weight in self._accepted]
        for depth in range(drafts):
            self._tried[depth] += sum(count >= depth for count in accepted)
            self._accepted[depth] += sum(count > depth for count in accepted)

    def expected_tokens(self) -> list[float]:
        """What a sequence gains from a step, by the number of its drafts."""
        tokens, surviving, rate, prior = [1.0], 1.0, 0.0, 1
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate, prior = (accepted + prior * rate) / (tried + prior), _PRIOR_DRAFTS
            surviving *= rate
            tokens.append(tokens[-1] + surviving)
        return tokens
