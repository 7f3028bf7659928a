"""The search behind `max_step_tokens="auto"`. It only makes plans, so it runs no trial.

The plan is made at the first step that works, and a larger step may only use what that leaves.
Steps are powers of two, so that a small change in free memory seldom calls for new trials.
"""

from collections.abc import Callable, Iterator

from core.device import Device
from core.device.cap import CONTEXT_BYTES
from core.discovery.offer import NoBackendError, Offer, Winners, as_served
from core.errors import ArchfitError
from core.ops import GemmRequest
from core.planning.arrange import Arrangement, Arranger
from core.planning.kv_pools import kv_groups

USUAL_STEP = 2048
"""The default step. Under `"auto"`, no larger one comes between two tokens of a running reply."""

_LARGER_STEPS = (4096, 8192, 16384)
_SMALLER_STEPS = tuple(USUAL_STEP >> halvings for halvings in range(1, USUAL_STEP.bit_length()))

_LEAST_STEP_TO_FIT = 256
"""Below this, a step saves little memory, and prefill spends its time on reading the weights."""

_TRIAL_BYTES_PER_VALUE = 32
"""What a trial or the tuner holds for each input and output of a GEMM's largest call.

That is the float32 reference, several results, and the temporaries of their comparison.
"""

ArrangerAt = Callable[[int], Arranger]
"""A step -> the arranger of the model with that step."""


def usual_step(max_batch: int | None) -> int:
    """Where the search starts. Every sequence needs a row of the step."""
    return max(USUAL_STEP, max_batch or 0)


def first_step(arranger_at: ArrangerAt, max_batch: int | None) -> int:
    """The usual step, or a smaller one if the backends or the memory need that.

    If no step helps, the caller gets one at which planning or loading gives the usual error.
    """
    steps = [usual_step(max_batch), *(step for step in _SMALLER_STEPS if step >= (max_batch or 1))]
    served = next((step for step in steps if _can_run(arranger_at(step))), steps[0])
    smaller = (step for step in steps if _LEAST_STEP_TO_FIT <= step < served)
    return next((step for step in (served, *smaller) if _fits(arranger_at(step))), served)


def larger_plans(plan: Arrangement, first: Arranger, arranger_at: ArrangerAt) -> list[Arrangement]:
    """The plan at each larger step that is worth having. `first` made it at the first step."""
    model, is_offloaded = plan.model, bool(plan.memory.slots)
    assert model
    if not first.chooser.device.is_gpu or model.max_step_tokens < USUAL_STEP:
        return []
    tokens = plan.memory.max_batch * model.max_context
    if kv_groups(model)[0].window is None:  # A windowed pool grows with the step.
        tokens = min(tokens, plan.memory.kv_pages * model.page_size)
    backends, plans = _backends(first, is_offloaded), []
    for step in (step for step in _LARGER_STEPS if model.max_step_tokens < step <= tokens):
        arranger = arranger_at(step)
        if not (
            _can_run(arranger, is_offloaded)
            and _backends(arranger, is_offloaded) == backends
            and _has_room_for_trials(arranger)
            and (larger := arranger.rearrange(plan))
        ):
            break
        plans.append(larger)
    return plans


def without_frozen_plans(device: Device, winners: Winners) -> Iterator[Offer]:
    """The winners whose tuning is frozen, and lacks a plan for some bucket of their request."""
    for request, winner in winners.items():
        if winner.backend.tactics and winner.tuning == "frozen":
            planner = winner.planner(device)
            keys = planner.tunable.keys(as_served(winner.backend, request))
            if planner.find(keys).keys() != set(keys):
                yield winner


def _backends(arranger: Arranger, is_offloaded: bool) -> tuple[list[str], bool]:
    """The winners' names in the order of the layers, and whether they run in graphs."""
    winners, graphs = arranger.winners(is_offloaded)
    return [winner.name for winner in winners.values()], graphs


def _can_run(arranger: Arranger, is_offloaded: bool = False) -> bool:
    """Whether every layer has a backend, and under frozen tuning a plan for each of its buckets."""
    try:
        winners, _ = arranger.winners(is_offloaded)
    except NoBackendError:
        return False
    return not any(without_frozen_plans(arranger.chooser.device, winners))


def _fits(arranger: Arranger) -> bool:
    try:
        arranger.arrange()
    except ArchfitError:
        return False
    return True


def _has_room_for_trials(arranger: Arranger) -> bool:
    """Verification and tuning run before the weights load, so they have all of the memory."""
    gemms = (request for request in arranger.demand if isinstance(request, GemmRequest))
    values = max(gemm.max_rows * (gemm.in_features + gemm.out_features) for gemm in gemms)
    return _TRIAL_BYTES_PER_VALUE * values <= arranger.available - CONTEXT_BYTES
