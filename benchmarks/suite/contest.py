"""One operation, ours against its peers': all are checked, and then timed in turns."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import attrs
from torch import Tensor

import core
from benchmarks import timing
from core.errors import summarize
from core.ops import Request

OURS = "archfit"
TOLERANCE = 2e-2
"""Of the relative L2 error against float32."""

_PASSES = 2  # over the copies in one graph, so that its launch counts for little


@attrs.frozen
class Side:
    calls: Sequence[Callable[[], Any]]
    """The operation on each of several copies of the same data."""

    unpack: Callable[[Any], Sequence[Tensor]]
    """From a call's result to tensors in the reference's order. It is not timed."""


@attrs.frozen
class Outcome:
    microseconds: dict[str, float]
    errors: dict[str, float]

    @property
    def speed_up(self) -> float:
        """Over the fastest peer."""
        peers = (time for name, time in self.microseconds.items() if name != OURS)
        return min(peers) / self.microseconds[OURS]


def contest(sides: Mapping[str, Side], expected: Sequence[Tensor], device: core.Device) -> Outcome:
    errors = {name: _checked_error(name, side, expected) for name, side in sides.items()}
    bursts = [[timing.Kept(call) for call in side.calls] * _PASSES for side in sides.values()]
    seconds = timing.seconds_per_call(bursts, device)
    return Outcome({name: 1e6 * time for name, time in zip(sides, seconds, strict=True)}, errors)


def copies_for(*tensors: Tensor) -> range:
    """As many as it takes for a call that reads these never to find them in a cache."""
    return range(max(2, math.ceil(timing.ROTATED_BYTES / sum(t.nbytes for t in tensors))))


def select(request: Request, device: core.Device) -> core.Selection:
    return core.select_backends(requests=[request], device=device, cuda_graphs=device.is_gpu)


def peer(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = f"this section needs its peer: install {package} ({summarize(error)})"
        raise core.ArchfitError(problem) from error


def _checked_error(name: str, side: Side, expected: Sequence[Tensor]) -> float:
    """The worst of the first call's results. The other calls differ only in their addresses."""
    errors = [
        float((found.reshape(wanted.shape) - wanted).norm() / wanted.norm())
        for found, wanted in zip(side.unpack(side.calls[0]()), expected, strict=True)
    ]
    if not all(error < TOLERANCE for error in errors):
        raise core.ArchfitError(f"{name} is wrong: its errors against float32 are {errors}")
    return max(errors)
