"""Tuning a selection's shapes before a model is loaded, while its memory is still free."""

from core.discovery.offer import as_served
from core.ops import Request
from core.selection.selection import Selection
from core.tuning.planner import Planner


def tunable_shapes(selection: Selection) -> dict[tuple[Planner, Request], list[Request]]:
    """The tuning keys of each shape. Several requests may share a shape."""
    shapes: dict[tuple[Planner, Request], list[Request]] = {}
    for choice in selection.choices.values():
        if choice.winner.backend.tactics:
            planner = choice.winner.planner(selection.device)
            keys = planner.tunable.keys(as_served(choice.winner.backend, choice.request))
            shapes[planner, keys[0]] = max(keys, shapes.get((planner, keys[0]), []), key=len)
    return shapes


def tune_ahead(selection: Selection) -> None:
    """Tune every bucket now, since tuning later would take memory that the plan has given away."""
    for (planner, _), keys in tunable_shapes(selection).items():
        if planner.mode == "read-write":
            planner.settle(keys)
