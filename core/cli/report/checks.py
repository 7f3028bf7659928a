"""The checks of a report, each of which is one call of a child process."""

import contextlib
import copy
import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs
import torch

from core.cli.report.coverage import covering_requests
from core.cli.report.layers import call_for, reach_on, steps_on
from core.cuda.sizes import divide_up
from core.device import Device
from core.discovery import builtin
from core.discovery.offer import Offer
from core.errors import ArchfitError
from core.isolation import Finding, Phase, Report
from core.ops import Request
from core.ops.table import OPERATIONS
from core.planning.memory import DEFAULT_MAX_BATCH
from core.testing.capture import check_capture
from core.testing.exercises import Call, Reach
from core.testing.races import check_repeats
from core.testing.tactics import tactic_cases
from core.testing.trial import SLACK, Trial, Workload, offer_for
from core.tuning import timing

_TACTICS_PER_CHECK = 8
_SHORT_REACH = {"sequences": 4, "context": 320}
"""For references and CPUs, which take one sequence and often one token at a time."""


@attrs.frozen
class Check:
    backend: str
    request: Request
    kind: Literal["calls", "tactics", "layer"]
    """Verification's calls on a small request, a share of its tactics, or a timed layer's steps."""

    tactics: tuple[int, int] = (0, 1)
    """(n, stride): which of the request's tactics are that share."""


def checks_of(offer: Offer, device: Device) -> list[Check]:
    """The checks on small requests. There are none if the backend cannot run on the device."""
    requests = covering_requests(offer, device)
    checks = [Check(offer.name, request, "calls") for request in requests]
    if requests and offer.backend.tactics:
        shares = 1
        with contextlib.suppress(ArchfitError):  # The check will then fail with that error.
            count = len(tactic_cases(offer.tunable(device), requests[0]))
            shares = divide_up(count, _TACTICS_PER_CHECK)
        checks += [Check(offer.name, requests[0], "tactics", (n, shares)) for n in range(shares)]
    return checks


@contextlib.contextmanager
def on_device(report: Report, device: Device) -> Iterator[None]:
    """Work on a stream that can be captured, and leave no memory held for the next call."""
    if device.is_gpu:
        report("starting CUDA", Phase.OURS)
        torch.cuda.set_device(device.torch_device)
    with timing.alone(device):
        yield
        gc.collect()  # A graph that was collected later could break a capture.


def untuned(backend: str, request: Request) -> Offer:
    """The backend with its default tactics, so that no plan is read or written."""
    return attrs.evolve(offer_for(backend, request), tuning="off")


def run_check(report: Report, check: Check, device: Device) -> dict[str, int | bool]:
    """Raise unless the backend passes. Return how much was tried."""
    report("looking for the plugin", Phase.OURS)
    offer = untuned(check.backend, check.request)
    run = {"calls": _calls, "tactics": _tactics, "layer": _layer}[check.kind]
    with on_device(report, device):
        return run(report, offer, check, device)


def _calls(report: Report, offer: Offer, check: Check, device: Device) -> dict[str, int | bool]:
    request, is_reference = check.request, offer.plugin == builtin.NAME
    reach = Reach(rows=request.max_rows, sequences=min(DEFAULT_MAX_BATCH, request.max_rows))
    if is_reference or not device.is_gpu:
        reach = attrs.evolve(reach, **_SHORT_REACH)
    trial = Trial(offer, request, device, reach, report, SLACK)
    captured = device.is_gpu and offer.backend.capturable and OPERATIONS[offer.op].runs_in_steps
    # Graphs go early, while any workspace is still small, so that a larger call outgrows it. One
    # call comes before them, so that a plain wrong result is not blamed on a graph.
    smallest, *others = trial.exercise.calls()
    repeats = _check_and_repeat(trial, [smallest], is_reference)
    if captured:
        check_capture(trial)
    repeats += _check_and_repeat(trial, others, is_reference)
    if not is_reference:
        trial.check_row_counts(sweep=False)
    return {"repeats": repeats, "captured": captured}


def _layer(report: Report, offer: Offer, check: Check, device: Device) -> dict[str, int | bool]:
    """This also compiles what the timing needs, while other children are busy too."""
    trial = Trial(offer, check.request, device, reach_on(device), report, SLACK)
    calls = (call_for(trial.exercise, step) for step in steps_on(device))
    return {"repeats": _check_and_repeat(trial, calls, offer.plugin == builtin.NAME)}


def _check_and_repeat(trial: Trial, calls: Iterable[Call], is_reference: bool) -> int:
    """A reference has no kernel of its own that could race, so it is not repeated."""
    repeats = 0
    for call in calls:
        trial.check_call(call, arguments := call.make_arguments())
        repeats += 0 if is_reference else check_repeats(trial, call, arguments)
    return repeats


def _tactics(report: Report, offer: Offer, check: Check, device: Device) -> dict[str, int | bool]:
    """Unlike verification, this excuses no wrong tactic, although the tuner would avoid it."""
    request, tunable, (first, stride) = check.request, offer.tunable(device), check.tactics
    trial = Trial(offer, request, device, Reach(rows=request.max_rows, sequences=1), report)
    work = Workload(request, device, tunable.quantizes_inputs)
    weights = copy.deepcopy(work.weights)
    specialize = trial.attempt("being built", lambda: tunable.pack(request, weights))
    cases = tactic_cases(tunable, request)[first::stride]
    for tactic, rows in cases:
        op = trial.attempt(f"compiling {tactic}", functools.partial(specialize, tactic))
        trial.attempt(f"running {tactic}", functools.partial(work.run, op, rows))
        report(f"repeating {tactic}", Phase.WAITING)
        try:
            work.check(op, rows)
        except Finding as finding:
            raise Finding(f"with {tactic}, {finding}") from None
    return {"tactics": len(cases)}
