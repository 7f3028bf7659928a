"""A backend's declaration: everything that the selector may know without importing a kernel."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from attrs import validators
from packaging.requirements import Requirement

from core.device import Device, Target
from core.units import parse_dtype

API_VERSION = 1
"""The plugin API that this core speaks. An entry module states its own as ARCHFIT_API."""


class Priority(enum.IntEnum):
    """Bands for `Backend.priority`. Add or subtract a little to order backends within one."""

    REFERENCE = 0
    PORTABLE = 100
    """A library call or a kernel that runs nearly anywhere."""

    TUNED = 200
    """Written for this operation, and measured to beat the portable ones."""

    SPECIALIZED = 300
    """Uses instructions that only its targets have."""


def _several(values: Iterable[str] | str) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _targets(texts: Iterable[Target | str] | str) -> tuple[Target, ...]:
    items = (texts,) if isinstance(texts, str) else texts
    return tuple(item if isinstance(item, Target) else Target.parse(item) for item in items)


def _dtypes(dtypes: Iterable[torch.dtype | str]) -> tuple[torch.dtype, ...]:
    return tuple(map(parse_dtype, dtypes))


def _requirements(texts: Iterable[Requirement | str] | str) -> tuple[Requirement, ...]:
    return tuple(Requirement(str(text)) for text in ((texts,) if isinstance(texts, str) else texts))


@attrs.frozen(kw_only=True)
class Backend:
    name: str = attrs.field(validator=validators.matches_re(r"\w+"))
    """The variant. Reports call the backend `plugin.variant`."""

    build: str | Callable[[Any, Any, Device], Any]
    """(request, weights, device) -> the operation. "module:name" is imported only if it wins."""

    priority: int = attrs.field(validator=validators.instance_of(int))
    targets: tuple[Target, ...] = attrs.field(converter=_targets)
    excluded: tuple[Target, ...] = attrs.field(default=(), converter=_targets)
    tested_on: tuple[str, ...] = attrs.field(default=(), converter=_several)
    """The architectures that it has been run on, such as "sm_90"."""

    capturable: bool
    """Whether it can be captured in a CUDA graph, and replayed with other inputs."""

    dtypes: tuple[torch.dtype, ...] = attrs.field(converter=_dtypes)
    formats: tuple[str, ...] = attrs.field(default=("dense",), converter=_several)
    fused: bool = False
    """For GEMM and attention. Unless set, it gets `request.plain()` and core adds the rest."""

    max_rows: int | None = None
    shared_memory: int = 0
    """Bytes per block that the device must offer."""

    requires: tuple[Requirement, ...] = attrs.field(default=(), converter=_requirements)
    """Distributions as pip spells them, such as "triton>=3.6"."""

    limits: Callable[[Any, Device], Iterable[str]] = lambda request, device: ()
    """(request, device) -> a reason for each of its own limits that the request breaks."""

    workspace: Callable[[Any, Device], int] = lambda request, device: 0
    """(request, device) -> the most bytes that a call holds besides its arguments and result."""
