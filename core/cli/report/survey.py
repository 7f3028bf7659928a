"""Making a report: first the checks side by side, and then the timings and the draw alone."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from core.cli.report import draw, speed
from core.cli.report.checks import Check, checks_of
from core.cli.report.coverage import reasons_against
from core.cli.report.facts import facts
from core.cli.report.file import Contents
from core.cli.report.layers import timed_layers
from core.cli.report.pool import HUNG, PASSED, SKIPPED, Pool, Result, attempt
from core.cli.report.privacy import Scrubber
from core.device import PROFILES, Device
from core.discovery.plugins import Plugin, not_found
from core.formats import registry
from core.isolation import Child
from core.tuning.document import Document
from core.verification.progress import Progress


class Survey:
    def __init__(self, device: Device, plugins: Sequence[Plugin], only: Sequence[str]) -> None:
        """Plan the work. `only` has names of plugins or backends, and none means all."""
        offers = [offer for plugin in plugins for offer in plugin.offers]
        known = {plugin.name for plugin in plugins} | {offer.name for offer in offers}
        for name in only:
            if name not in known:
                raise not_found(f"there is no plugin or backend {name!r}", plugins)
        offers = [o for o in offers if not only or o.plugin in only or o.name in only]
        formats = [each for plugin in plugins for each in plugin.formats]
        small = [(offer, checks_of(offer, device)) for offer in offers]
        layers = timed_layers(offers, formats, device)

        self._device, self._offers, self._formats = device, offers, formats
        self._layers = [Check(offer.name, request, "layer") for offer, request in layers]
        self._checks = [check for _, checks in small for check in checks] + self._layers
        self._results: dict[Check, Result] = {}
        self._draw: Document | None = None
        self._on_change: Callable[[Contents], None] = lambda contents: None
        included = {*only, *(offer.plugin for offer in offers)}
        self._contents: Contents = {
            "complete": False,
            "only": list(only),
            **facts(device, [plugin for plugin in plugins if not only or plugin.name in included]),
            "not_tried": [
                {"op": offer.op, "backend": offer.name, "reasons": reasons_against(offer, device)}
                for offer, checks in small
                if not checks
            ],
            "ceilings": None,
            "timings": [],
            "faults": [],
            "seconds": {},
        }
        self._scrub = Scrubber(_public_words(device, self._checks))

    def run(self, save: Callable[[Contents], None]) -> None:
        """Do the work, and pass the report so far to `save` after each result."""
        self._on_change = save
        self._save()
        self._check()
        if not self._device.stand_in:
            with Child() as child:  # It gets only kernels that have passed, so one can run all.
                self._time(child)
                self._tune(child)
        self._contents["complete"] = True

    def contents(self) -> Contents:
        """The report so far, without any path, user name or host name."""
        checks = [_entry(check, self._results.get(check)) for check in self._checks]
        tuned = self._draw and draw.as_json(self._draw)
        return dict(self._scrub(self._contents | {"checks": checks, "draw": tuned}))

    def _save(self) -> None:
        self._on_change(self.contents())

    def _check(self) -> None:
        def record(check: Check, result: Result) -> None:
            self._results[check] = result
            progress.advance()
            self._save()

        with self._part("checks", len(self._checks)) as progress:
            Pool(self._device, functools.partial(progress.show, doing="checking"), record).run(
                self._checks
            )

    def _time(self, child: Child) -> None:
        layers = [
            check for check in self._layers if self._is_sound(check.request.op, check.backend)
        ]
        if not layers:
            return
        with self._part("timings", 1 + len(layers)) as progress:
            alone = functools.partial(self._alone, child, progress)
            ceilings = alone("measuring", "the ceilings", speed.measure_ceilings).value
            self._contents["ceilings"] = ceilings
            for check in layers:
                result = alone(
                    "timing", check.backend, speed.time_layer, check.backend, check.request
                )
                for timed in result.value or ():
                    share = ceilings and speed.share_of_roofline(timed, ceilings)
                    self._contents["timings"].append(_subject(check) | timed | {"roofline": share})
                self._save()

    def _tune(self, child: Child) -> None:
        sound = [offer for offer in self._offers if self._is_sound(offer.op, offer.name)]
        if not (shapes := draw.shapes_to_tune(sound, self._formats, self._device)):
            return
        with self._part("draw", len(shapes)) as progress:
            for offer, request in shapes:
                name = offer.name
                result = self._alone(
                    child, progress, "tuning", name, draw.tune_shape, name, request
                )
                if result.outcome == HUNG:
                    break
                if result.outcome == PASSED:
                    self._add_plans(name, draw.from_json(result.value["draw"]))
                    for fault in result.value["faults"]:
                        self._note_fault(f"tuning {name}", fault)
                self._save()

    def _add_plans(self, backend: str, new: Document) -> None:
        """A draw that was scrubbed would no longer fit its plugin, so it is left out instead."""
        if self._scrub(stored := draw.as_json(new)) != stored:
            self._note_fault(f"tuning {backend}", "its draw would show a path or a private name")
        else:
            self._draw = attrs.evolve(new, plans=new.plans | (self._draw or new).plans)

    def _alone(
        self,
        child: Child,
        progress: Progress,
        doing: str,
        subject: str,
        function: Callable[..., Any],
        *arguments: Any,
    ) -> Result:
        show = functools.partial(progress.show, subject, doing=doing)
        result = attempt(child, function, *arguments, self._device, on_step=show)
        if result.message:
            self._note_fault(f"{doing} {subject}", result.message)
        progress.advance()
        return result

    def _note_fault(self, during: str, message: str) -> None:
        self._contents["faults"].append({"during": during, "message": message})

    def _is_sound(self, op: str, backend: str) -> bool:
        own = [r for c, r in self._results.items() if (c.request.op, c.backend) == (op, backend)]
        return bool(own) and all(result.outcome == PASSED for result in own)

    @contextlib.contextmanager
    def _part(self, name: str, steps: int) -> Iterator[Progress]:
        start = time.monotonic()
        try:
            with Progress(steps, self._device) as progress:
                yield progress
        finally:
            self._contents["seconds"][name] = round(time.monotonic() - start, 1)


def _public_words(device: Device, checks: Sequence[Check]) -> list[str]:
    """What only NVIDIA and archfit have named. A plugin may be named after its owner."""
    formats = [each.name for each in registry.BUILT_IN]
    requests = (c.request for c in checks if c.request.weight_format in (None, *formats))
    return [str(device.stand_in or device), *PROFILES, *formats, *map(str, requests)]


def _subject(check: Check) -> dict[str, Any]:
    request = check.request
    return {
        "op": request.op,
        "backend": check.backend,
        "format": request.weight_format,
        "request": str(request),
    }


def _entry(check: Check, result: Result | None) -> dict[str, Any]:
    result = result or Result(SKIPPED, "the report ended before it")
    return _subject(check) | {
        "kind": check.kind,
        "outcome": result.outcome,
        "message": result.message,
        "seconds": result.seconds,
        **(result.value or {}),
    }
