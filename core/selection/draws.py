"""Checking a draw against the installed plugin, and installing it."""

import os
import re
from pathlib import Path
from typing import Any

import attrs

from core import ops
from core.device import Device, DeviceLike, resolve_device
from core.discovery.offer import Offer
from core.discovery.plugins import find_offers
from core.errors import ArchfitError, summarize
from core.ops.table import OPERATIONS
from core.selection.judge import Setting, objections
from core.tuning.document import Document, Identity, Plan, blank_plan, differences, show
from core.tuning.draws import read_draw
from core.tuning.store import Store
from core.tuning.tunable import ASSEMBLERS, device_fields
from core.units import GiB


@attrs.frozen
class Draw:
    """A draw that has passed verification."""

    document: Document
    offer: Offer
    """Its backend, with the draw's options."""

    tactics: dict[ops.Request, Any]


def verify_draw(path: str | os.PathLike[str]) -> None:
    """Raise an ArchfitError unless the draw is intact and fits the installed plugin.

    It needs no GPU, so a plugin's tests can call it for every draw that the plugin ships.
    """
    open_draw(Path(path))


def open_draw(path: Path, device: Device | None = None) -> Draw:
    """Read and verify a draw. If a `device` is given, the draw must have been made for it."""
    try:
        document = read_draw(path)
        offer, described = _origin(document.identity)
        # The device goes first, since on another one the options may have no value.
        differing = differences(document.identity, device_fields(device or described), partial=True)
        if not differing:
            identity = offer.tunable(device or described).identity()
            partial = device is None or not device.is_here
            differing = differences(document.identity, identity, partial)
        if differing:
            what = "for another configuration" if device else "stale"
            raise ArchfitError(f"it is {what}: {'; '.join(differing.values())}")
        if not described.is_here:
            _check_toolchain(document.identity, offer)
        if not document.plans:
            raise ArchfitError("it has no plans")
        tactics = dict(_legal(plan, offer, described) for plan in document.plans.values())
    except ArchfitError as error:
        raise ArchfitError(f"the draw {path} is rejected: {error}") from error
    return Draw(document, offer, tactics)


def install_draw(path: Path, device: DeviceLike = None) -> Path:
    """Add its plans to those installed for this machine, and give the file that holds them."""
    here, _ = resolve_device(device)
    if not here.is_here:
        raise ArchfitError(f"{here} is only a description: install the draw on its machine")
    document = open_draw(path, here).document
    store = Store(document.identity, "installed")
    try:
        store.merge(document.plans)
    except (OSError, ArchfitError) as error:
        raise ArchfitError(f"cannot install the draw in {store.path}: {error}") from error
    return store.path


def _origin(identity: Identity) -> tuple[Offer, Device]:
    try:
        name, op, arch = (str(identity[field]) for field in ("backend", "op", "arch"))
        options = tuple(identity["options"].items())
        device = Device(
            name=identity["gpu"],
            capability=None if arch == "cpu" else divmod(int(arch.removeprefix("sm_")), 10),
            multiprocessors=identity["multiprocessors"],
            shared_memory=identity["shared_memory"],
            unified_memory=identity["unified_memory"],
            total_bytes=1024 * GiB,  # Tactics do not depend on this.
        )
    except (KeyError, ValueError, AttributeError) as error:
        raise ArchfitError(f"its identity is incomplete ({summarize(error)})") from error
    for offer in find_offers(name):
        if offer.op == op and offer.backend.tactics:
            return attrs.evolve(offer, chosen=options), device
    raise ArchfitError(f"{name} has no tactics for {op}")


def _check_toolchain(identity: Identity, offer: Offer) -> None:
    """Check that the toolchain's fields are well formed. Only the draw's machine can do more."""
    assert offer.backend.tactics
    names, compiler = set(offer.backend.tactics.compiler), identity.get("compiler")
    optional = set(ASSEMBLERS if "triton" in names else ())
    possible = {name: _is_version(identity.get(name)) for name in ("cuda_runtime", "cuda_driver")}
    possible["compiler"] = (
        isinstance(compiler, dict)
        and names <= set(compiler) <= names | optional
        and all(map(_is_version, compiler.values()))
    )
    for field, is_possible in possible.items():
        if field not in identity:
            raise ArchfitError(f"its identity lacks {field}")
        if not is_possible:
            raise ArchfitError(f"its {field} cannot be {show(identity[field])}")


def _is_version(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\d[\w.+!-]*", value))


def _legal(plan: Plan, offer: Offer, device: Device) -> tuple[ops.Request, Any]:
    """Return the plan's key and tactic, or refuse a plan that the backend could not have made."""
    what = f"its plan for {plan.rows} row(s) of {show(plan.request)}"
    kind, tunable = OPERATIONS[offer.op].request, offer.tunable(device)
    try:
        key = tunable.key(kind(**plan.request, max_rows=plan.rows), plan.rows)
    except (TypeError, ArchfitError) as error:
        raise ArchfitError(f"{what} is for no valid request ({error})") from error
    if blank_plan(key).address != plan.address:
        raise ArchfitError(f"{what} is not for a bucket of a plain request")
    setting = Setting(device=device, cuda_graphs=False, shortfalls={})
    if reasons := objections(offer.backend, key, setting):
        raise ArchfitError(f"{what} is for a backend that {'; '.join(reasons)}")
    for tactic in tunable.candidates(key):
        if tactic._asdict() == plan.tactic:
            return key, tactic
    raise ArchfitError(f"{what} has the tactic {show(plan.tactic)}, which is not a candidate")
