"""The commands about this machine: its devices, its plugins, and whether their backends work."""

import logging
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from core.cli import check as checking
from core.device import PROFILES, Device, resolve_device
from core.device.files import dump_device
from core.discovery.plugins import discover
from core.errors import ArchfitError
from core.units import format_bytes
from core.verification.verifier import describe


def check(
    model: Annotated[str | None, typer.Argument(help="Default: typical layers.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Discard the device's verdicts.")] = False,
    **keywords: Any,
) -> None:
    """Try every backend that could serve a layer against the reference. Exits 1 if one fails."""
    # Warnings would concern a plan that is not shown.
    logging.getLogger("archfit").setLevel(logging.ERROR)
    start = time.perf_counter()
    result = checking.check(model, fresh, **keywords)
    groups: dict[tuple[str, str], list[Any]] = {}
    for job, verdict in result.verdicts.items():
        groups.setdefault((job.request.op, job.backend), []).append((job, verdict))
    for (op, backend), results in groups.items():
        failures = [(job, verdict) for job, verdict in results if verdict.failure]
        requests = len({job.request for job, _ in results})
        modes = "eager and captured" if any(job.captured for job, _ in results) else "eager"
        outcome = "FAILED" if failures else "passed"
        print(f"{op:<11}{backend:<23} {outcome}: {requests} request(s), {modes}")
        for job, verdict in failures:
            print(f"  {job.request}\n    {describe(verdict)}")
    for (op, backend), reasons in result.untried.items():
        print(f"{op:<11}{backend:<23} not tried: {'; '.join(reasons)}")
    for plugin in result.broken_plugins:
        print(f"broken plugin {plugin.name}: {plugin.error}")
    print(
        f"{len(result.verdicts)} trials on {result.device}, {result.cached} of them cached, "
        f"in {time.perf_counter() - start:.2f} s"
    )
    raise typer.Exit(0 if result.passed else 1)


def devices(
    dump: Annotated[Path | None, typer.Option(help="Write a file for `plan --device`.")] = None,
    device: Annotated[str | None, typer.Option(help="What to dump. Default: the GPU.")] = None,
) -> None:
    """List this machine's device and the profiles, or write one to a file."""
    if dump is not None:
        text = dump_device(resolve_device(device or "cuda")[0])
        try:
            with dump.open("x") as file:
                print(text, file=file)
        except OSError as error:
            raise ArchfitError(f"cannot create {dump}: {error.strerror}") from error
        return
    try:
        first = _row(device or "(here)", resolve_device(device)[0])
    except ArchfitError as error:
        if device is not None:
            raise
        first = f"{'(here)':<15}{error}"
    print(f"{'name':<15}{'device':<31}{'arch':<8}{'SMs':>4}{'shared/block':>14}{'memory':>12}")
    print(first, *(_row(*item) for item in PROFILES.items() if device is None), sep="\n")


def _row(name: str, device: Device) -> str:
    counts = f"{device.multiprocessors:>4}{device.shared_memory // 1024:>10} KiB"
    memory = format_bytes(device.total_bytes).rjust(12) + " unified" * device.unified_memory
    return f"{name:<15}{device.name:<31}{device.arch:<8}{counts * device.is_gpu:<18}{memory}"


def plugins() -> None:
    """List the installed plugins and what they offer."""
    for plugin in discover():
        print(f"{plugin.name} ({plugin.origin})")
        if plugin.error:
            print(f"  broken: {plugin.error}")
        for offer in plugin.offers:
            backend = offer.backend
            facts = [
                f"needs {' or '.join(map(str, backend.targets))}",
                *(f"excludes {target}" for target in backend.excluded),
                *(f"only when forced on {target}" for target in backend.only_forced_on),
                f"run on {', '.join(backend.tested_on) or 'nothing'}",
                "capturable" if backend.capturable else "not capturable",
                f"priority {backend.priority:d}",
                *(f"feature {name}" for name in backend.features),
                *(["tunable"] if backend.tactics else []),
                *(f"option {plugin.name}.{name}" for name in backend.options),
            ]
            print(f"  {offer.op:<11}{offer.name:<23} {'; '.join(facts)}")
        for extension in plugin.extensions:
            print(f"  {extension}")
