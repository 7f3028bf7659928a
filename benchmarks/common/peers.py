"""Comparing our implementation of an operation with its peers', which are other libraries."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import attrs
from torch import Tensor

import core
from benchmarks.common import timing
from benchmarks.common.checks import require_close
from core.errors import summarize
from core.ops import Request

OURS = "archfit"

_TOLERANCE = 2e-2
"""The relative error that is allowed against float32."""

_PASSES = 2
"""How often a graph goes over the copies of the data, so that its own launch counts for little."""


@attrs.frozen
class Implementation:
    calls: Sequence[Callable[[], Any]]
    """The operation on each of several copies of the same data."""

    unpack: Callable[[Any], Sequence[Tensor]] = lambda result: [result]
    """Turns a call's result into tensors in the reference's order. It is not timed."""


@attrs.frozen
class Comparison:
    microseconds: dict[str, float]
    errors: dict[str, float]

    @property
    def speed_up(self) -> float:
        """Over the fastest peer."""
        peers = (time for name, time in self.microseconds.items() if name != OURS)
        return min(peers) / self.microseconds[OURS]


def check_and_time(
    implementations: Mapping[str, Implementation], expected: Sequence[Tensor], device: core.Device
) -> Comparison:
    errors = {name: _checked_error(name, each, expected) for name, each in implementations.items()}
    bursts = [
        [timing.KeepResult(call) for call in each.calls] * _PASSES
        for each in implementations.values()
    ]
    seconds = timing.medians(timing.time_calls(bursts, device))
    return Comparison({name: 1e6 * s for name, s in zip(errors, seconds, strict=True)}, errors)


def copies_for(tensor: Tensor) -> range:
    """As many copies as it takes for a call that reads the tensor never to find it in a cache."""
    return range(max(2, math.ceil(timing.ROTATED_BYTES / tensor.nbytes)))


def select(request: Request, device: core.Device) -> core.Selection:
    return core.select_backends(requests=[request], device=device, cuda_graphs=device.is_gpu)


def import_peer(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = f"this benchmark needs its peer: install {package} ({summarize(error)})"
        raise core.ArchfitError(problem) from error


def _checked_error(name: str, implementation: Implementation, expected: Sequence[Tensor]) -> float:
    """The worst of the first call's results. The other calls differ only in their addresses."""
    results = implementation.unpack(implementation.calls[0]())
    pairs = zip(results, expected, strict=True)
    return max(require_close(name, found, wanted, _TOLERANCE) for found, wanted in pairs)
