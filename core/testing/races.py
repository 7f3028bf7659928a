"""Looking for a race: one call many times over, which must give the same bits each time."""

import copy
import time
from typing import Any

import torch
from torch import Tensor

from core.isolation import Finding
from core.testing.exercises import Call
from core.testing.state import State
from core.testing.tensors import bits, leaves, poison
from core.testing.trial import Trial

_ROUNDS, _RUNS_PER_ROUND = 10, 10
"""The host waits for the device only once in a round."""

_SECONDS = 1.0
"""No further round of a call starts after this long."""


def check_repeats(trial: Trial, call: Call, arguments: tuple[Any, ...]) -> int:
    """Repeat a call that has passed `check_call`, and return the number of its runs."""
    working, step = copy.deepcopy(arguments), f"repeating {call.label}"
    states = tuple(argument for argument in working if isinstance(argument, State))

    def run() -> Any:
        for ours, given in zip(leaves(working), leaves(arguments), strict=True):
            ours.copy_(given)
        return call.apply(trial.op, *working)

    def differs() -> Tensor:
        result = run()
        pairs = zip(leaves((result, states)), leaves(first), strict=True)
        changed = torch.stack([(bits(ours) != bits(theirs)).any() for ours, theirs in pairs])
        if result is not None:  # Otherwise a run that skips a write would find it done.
            poison(result)
        return changed.any()

    def play_round() -> Tensor:
        return torch.stack([differs() for _ in range(_RUNS_PER_ROUND)]).sum()

    first = copy.deepcopy((trial.attempt(step, run), states))
    deadline, runs = time.monotonic() + _SECONDS, 0
    for _ in range(_ROUNDS):
        runs += _RUNS_PER_ROUND
        if count := int(trial.attempt(step, play_round)):
            raise Finding(f"{count} of {runs} repeats of {call.label} differ from the first run")
        if time.monotonic() > deadline:
            break
    return runs
