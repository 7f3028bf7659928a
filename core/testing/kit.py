"""A backend's contract as a list of cases, for any test runner."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from unittest import SkipTest

import attrs
import torch

from core.device import PROFILES, Device
from core.device.detect import detect_cpu
from core.discovery.offer import Offer, as_served
from core.discovery.plugins import find_offers
from core.errors import ArchfitError
from core.isolation import Child, ChildError, Finding
from core.ops import Request
from core.ops.table import OPERATIONS
from core.planning.memory import DEFAULT_MAX_BATCH
from core.testing.compiling import Compiler
from core.testing.rig import Rig, prepare_interpreter, refusals, uses_nvrtc, uses_triton
from core.testing.samples import samples, variations
from core.verification.verdicts import Job
from core.verification.verifier import TRIAL


@attrs.frozen
class Case:
    name: str
    run: Callable[[], None]
    """Fails with an AssertionError or the backend's own error, and skips with `SkipTest`."""

    def __str__(self) -> str:
        return self.name


def cases(
    backend: str,
    requests: Iterable[Request] | None = None,
    *,
    compiled: Iterable[Request] | Mapping[str, Iterable[Request]] | None = None,
) -> list[Case]:
    """The cases of the installed backend "plugin.variant".

    It is run on `requests`, by default small samples, and on variations of them for each
    declared feature and for other page sizes. Its kernels are compiled for every architecture
    with all those, or with `compiled`, which can be too large to run without a GPU.
    If `compiled` maps names of profiles to requests, only those pairs are compiled.
    """
    offers = {offer.op: offer for offer in find_offers(backend)}

    def sampled(rows: int) -> list[Request]:
        return [r for offer in offers.values() for r in samples(offer, rows) if _runs(offer, r)]

    run = _with_variations(offers, sampled(256) if requests is None else list(requests))
    if not run:
        raise ArchfitError(f"there is no request that {backend} takes; pass some that it does")
    if compiled is None:
        compiled = _with_variations(offers, sampled(2048)) if requests is None else run
    built = _by_profile(compiled)
    _require_served(offers, chain(*built.values()))
    if isinstance(compiled, Mapping):
        _require_taken(offers, built)
    return [case for offer in offers.values() for case in _cases(offer, run, built)]


def _with_variations(offers: Mapping[str, Offer], requests: list[Request]) -> list[Request]:
    _require_served(offers, requests)
    further: list[Request] = []
    for op, offer in offers.items():
        if given := [request for request in requests if request.op == op]:
            further += variations(offer, given, functools.partial(_runs, offer))
    return list(dict.fromkeys([*requests, *further]))


def _require_served(offers: Mapping[str, Offer], requests: Iterable[Request]) -> None:
    backend = next(iter(offers.values())).name
    for request in requests:
        if not isinstance(request, Request) or request.op not in offers:
            raise ArchfitError(f"{backend} serves {' and '.join(offers)}, not {request}")
        if not _runs(offer := offers[request.op], request):
            found = (refusals(offer, request, device, installed=False) for device in _devices())
            fewest = min(found, key=len)
            raise ArchfitError(f"{backend} takes {request} on no device: {'; '.join(fewest)}")


def _by_profile(
    compiled: Iterable[Request] | Mapping[str, Iterable[Request]],
) -> dict[str, tuple[Request, ...]]:
    if not isinstance(compiled, Mapping):
        return dict.fromkeys(PROFILES, tuple(compiled))
    if unknown := [name for name in compiled if name not in PROFILES]:
        raise ArchfitError(f"there is no profile {unknown[0]!r}; there are {', '.join(PROFILES)}")
    return {name: tuple(requests) for name, requests in compiled.items()}


def _require_taken(offers: Mapping[str, Offer], compiled: Mapping[str, Sequence[Request]]) -> None:
    """A pair that was asked for by name must not be passed over in silence."""
    for name, requests in compiled.items():
        for request in requests:
            offer, device = offers[request.op], PROFILES[name]
            if found := refusals(offer, _as_run_on(device, request), device, installed=False):
                raise ArchfitError(f"{offer.name} does not take {request} on {name}: {found[0]}")


def _devices() -> list[Device]:
    return [detect_cpu(), *PROFILES.values()]


def _runs(offer: Offer, request: Request) -> bool:
    return any(not refusals(offer, request, device, installed=False) for device in _devices())


def _cases(
    offer: Offer, requests: Sequence[Request], compiled: Mapping[str, Sequence[Request]]
) -> Iterator[Case]:
    """For those of the requests that are for the offer's operation."""
    if uses_triton(offer):
        prepare_interpreter()
    for request in (r for r in requests if r.op == offer.op):
        checks = {"results": _results}
        if offer.backend.capturable and OPERATIONS[request.op].runs_in_steps:
            checks["graphs"] = _graphs
        for name, check in checks.items():
            yield Case(f"{offer.name}-{name}-{request}", functools.partial(check, offer, request))
    own = {name: [r for r in listed if r.op == offer.op] for name, listed in compiled.items()}
    if any(own.values()) and (uses_triton(offer) or uses_nvrtc(offer)):
        yield Case(f"{offer.name}-compiles-{offer.op}", functools.partial(_compiles, offer, own))


def _results(offer: Offer, request: Request) -> None:
    rig = Rig.at_hand(offer, request)
    with torch.inference_mode():
        trial = rig.trial()
        trial.check([*trial.exercise.calls(), *trial.exercise.edge_calls()])
        if not rig.is_interpreted:
            trial.check_row_counts()


def _graphs(offer: Offer, request: Request) -> None:
    """In a child, since a failed capture would take the following tests with it."""
    rig = Rig.at_hand(offer, request)
    if rig.device.index is None:
        raise SkipTest("capture needs a GPU that the backend runs on")
    batch = min(DEFAULT_MAX_BATCH, request.max_rows)
    job = Job(backend=offer.name, request=rig.request, max_batch=batch, captured=True)
    with Child() as child:
        try:
            child.call(TRIAL, job, rig.device, None, 1.0)
        except ChildError as error:
            raise Finding(str(error)) from None


def _as_run_on(device: Device, request: Request) -> Request:
    """A bfloat16 model runs in float16 on a card without that type."""
    is_cast = request.dtype == torch.bfloat16 and not device.has_bfloat16
    return attrs.evolve(request, dtype=torch.float16) if is_cast else request


def _compiles(offer: Offer, compiled: Mapping[str, Sequence[Request]]) -> None:
    failures, tried = [], False
    with Compiler() as compiler:
        for name, requests in compiled.items():
            device = PROFILES[name]
            posed = dict.fromkeys(_as_run_on(device, request) for request in requests)
            taken = [r for r in posed if not refusals(offer, r, device, installed=False)]
            if not taken:
                continue
            if lacking := refusals(offer, taken[0], device):
                warnings.warn(
                    f"{offer.name} is not compiled for {name}: {lacking[0]}", stacklevel=1
                )
                continue
            served = [as_served(offer.backend, request) for request in taken]
            if fault := compiler.fault(offer.name, served, name):
                failures.append(f"on {name} ({device.arch}): {fault}")
            tried = True
    if failures:
        raise Finding("\n".join(failures))
    if not tried:
        raise SkipTest(f"{offer.name} can be compiled for no profile here")
