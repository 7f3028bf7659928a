"""`archfit check`: verifying every backend that could serve a layer, and not only the winners."""

from typing import Any

import attrs
import torch

from core.device import Device, resolve_device
from core.errors import ArchfitError
from core.ops import Request
from core.selection.choose import Rejection
from core.selection.discovery import Offer, Plugin
from core.selection.judge import reaches
from core.selection.select import batch_ceiling, select_backends
from core.selection.selection import Selection
from core.selection.verdicts import Job, Verdict
from core.selection.verification import Verifier

Name = tuple[str, str]
"""An operation, and a backend's name."""


@attrs.frozen(kw_only=True)
class Checkup:
    device: Device
    verdicts: dict[Job, Verdict]
    cached: int
    untried: dict[Name, tuple[str, ...]]
    """The backends that can serve none of the requests, with the reasons."""

    broken_plugins: tuple[Plugin, ...]

    @property
    def passed(self) -> bool:
        return not self.broken_plugins and not any(v.failure for v in self.verdicts.values())


def check(model: str | None = None, fresh: bool = False, **keywords: Any) -> Checkup:
    """Takes `select_backends`' keywords. Claims of capture are tried unless graphs are off."""
    device, _ = resolve_device(keywords.get("device"))
    if not device.is_here:
        raise ArchfitError(f"{device} is only a description: it can be planned for, not checked")
    graphs = device.is_gpu and keywords.get("cuda_graphs") is not False
    keywords |= {"device": device, "cuda_graphs": False, "verify": "never"}
    selection = select_backends(model, **keywords)
    verifier = Verifier(device, batch_ceiling(keywords.get("max_batch")), selection.memory_limit)

    able, untried = _able(selection), _untried(selection)
    if model is None and keywords.get("dtype") is None:
        for dtype in _other_dtypes(selection, untried):
            others = _able(select_backends(**keywords | {"dtype": dtype}))
            able += [(o, request) for o, request in others if (o.op, o.name) in untried]
            tried = {(offer.op, offer.name) for offer, _ in able}
            untried = {name: reasons for name, reasons in untried.items() if name not in tried}

    tasks = [task for offer, request in able for task in verifier.tasks(offer, request, graphs)]
    if fresh:
        verifier.start_over()
    verifier.recall(tasks)
    cached = len(verifier.verdicts)
    verifier.settle(tasks)
    return Checkup(
        device=device,
        verdicts={job: verifier.verdicts[job] for _, job in tasks},
        cached=cached,
        untried=untried,
        broken_plugins=selection.broken_plugins,
    )


def _able(selection: Selection) -> list[tuple[Offer, Request]]:
    """Placements too, whether or not this selection has a use for one."""
    chosen = [(offer, r) for r, choice in selection.choices.items() for offer in choice.able]
    return chosen + [(v.offer, request) for v, request in _rejected(selection) if not v.reasons]


def _rejected(selection: Selection) -> list[tuple[Rejection, Request]]:
    passed_over = selection.experts.passed_over if selection.experts else {}
    verdicts = [*((r, c.rejected) for r, c in selection.choices.items()), *passed_over.items()]
    return [(verdict, request) for request, found in verdicts for verdict in found]


def _untried(selection: Selection) -> dict[Name, tuple[str, ...]]:
    """Each with its reasons for the request that it came closest to."""
    tried = {(offer.op, offer.name) for offer, _ in _able(selection)}
    rejections = sorted((r for r, _ in _rejected(selection)), key=lambda r: -len(r.reasons))
    names = (((r.offer.op, r.offer.name), r.reasons) for r in rejections)
    return {name: reasons for name, reasons in names if name not in tried}


def _other_dtypes(selection: Selection, untried: dict[Name, Any]) -> list[Any]:
    """Those that would give a backend its turn which does not take the device's default."""
    device = selection.device
    backends = [
        rejection.offer.backend
        for rejection, request in _rejected(selection)
        if (rejection.offer.op, rejection.offer.name) in untried
        and request.dtype not in rejection.offer.backend.dtypes
        and reaches(rejection.offer.backend, device)
    ]
    dtypes = dict.fromkeys(dtype for backend in backends for dtype in backend.dtypes)
    return [dtype for dtype in dtypes if dtype != torch.bfloat16 or device.has_bfloat16]
