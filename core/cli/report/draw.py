"""The report's draw: which shapes it has, tuning them in a child, and getting it out again."""

import json
import logging.handlers
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core.cli.report.checks import on_device, untuned
from core.cli.report.layers import layer, winner
from core.device import Device
from core.discovery.offer import Offer, as_served
from core.errors import ArchfitError
from core.formats import WeightFormat
from core.formats.nvfp4 import NVFP4
from core.isolation import Phase, Report
from core.ops import Request
from core.tuning import timing
from core.tuning.document import Document, Plans
from core.tuning.draws import write_draw
from core.tuning.tunable import Tunable
from core.tuning.tuner import Tuner

_QWEN3_5_27B = ((6144, 5120), (5120, 14336), (17408, 5120), (5120, 34816))
"""The inputs and outputs of its quantized projections, from the smallest to the largest."""

_ON_CPU = ((256, 256),)


def shapes_to_tune(
    offers: Sequence[Offer], formats: Sequence[WeightFormat], device: Device
) -> list[tuple[Offer, Request]]:
    """The projections in NVFP4, or else in the first format whose winner has tactics."""
    shapes = _QWEN3_5_27B if device.is_gpu else _ON_CPU
    for weights in sorted(formats, key=lambda each: each is not NVFP4):
        sizes = ({"in_features": inputs, "out_features": outputs} for inputs, outputs in shapes)
        requests = [layer("gemm", size, weights, device) for size in sizes]
        if (offer := winner(offers, requests[0], device)) and offer.backend.tactics:
            won = (request for request in requests if winner(offers, request, device) is offer)
            return [(offer, as_served(offer.backend, request)) for request in won]
    return []


def tune_shape(report: Report, backend: str, request: Request, device: Device) -> dict[str, Any]:
    """Return one shape's draw and its faulty tactics. No stored plan is read or written."""
    tunable, log = untuned(backend, request).tunable(device), logging.getLogger("archfit")
    log.addHandler(warnings := logging.handlers.BufferingHandler(sys.maxsize))
    with on_device(report, device):
        draw = Document(tunable.identity(), _tune(report, tunable, request))
    log.removeHandler(warnings)
    # Other warnings are about the machine, such as a cache that cannot be written.
    faults = [text for each in warnings.buffer if (text := each.getMessage()).startswith(backend)]
    return {"draw": as_json(draw), "faults": faults}


def _tune(report: Report, tunable: Tunable, request: Request) -> Plans:
    keys, plans = tunable.keys(request), Plans()
    report("compiling tactics", Phase.THEIRS)
    tuner = Tuner(tunable, keys[-1])
    tuner.compile(tactic for key in keys for tactic in tunable.candidates(key))
    for key in keys:
        report(f"tuning {key.max_rows} row(s) of {key}", Phase.THEIRS)
        with timing.alone(tunable.device):
            plan = tuner.tune(key)
        plans[plan.address] = plan
    return plans


def as_json(draw: Document) -> dict[str, Any]:
    return dict(json.loads(draw.encode()))


def from_json(draw: Any) -> Document:
    return Document.decode(json.dumps(draw).encode())


def export(draw: Any, folder: Path) -> Path:
    """Write a report's draw as `archfit tune --export` would have."""
    if draw is None:
        raise ArchfitError("the report has no draw to export")
    try:
        document = from_json(draw)
    except ArchfitError as error:
        raise ArchfitError(f"the report's draw is rejected: {error}") from error
    # The file is named after these, and the report may come from anyone.
    match document.identity:
        case {"backend": str(backend), "gpu": str()} if re.fullmatch(r"\w[\w.-]*", backend):
            return write_draw(document, folder)
    raise ArchfitError("the report's draw is rejected: it names no valid backend and card")
