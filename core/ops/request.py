"""What every operation's request has in common."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

from core.errors import ArchfitError, require_count
from core.units import format_dtype, parse_dtype


def positive(_record: object, field: "attrs.Attribute[int]", value: int) -> None:
    require_count(field.name, value)


def whole(_record: object, field: "attrs.Attribute[int]", value: int) -> None:
    require_count(field.name, value, least=0)


def finite(_record: object, field: "attrs.Attribute[float]", value: float) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise ArchfitError(f"{field.name} must be a finite number, not {value!r}")


def flag(_record: object, field: "attrs.Attribute[bool]", value: bool) -> None:
    """A tensor in a flag's place is a likely slip, and has no truth value."""
    if not isinstance(value, Integral | np.bool_) or value not in (True, False):
        raise ArchfitError(f"{field.name} must be True or False, not {reprlib.repr(value)}")


@attrs.frozen(kw_only=True)
class Request:
    """One layer's work, described without its weights. Equal layers make equal requests."""

    op: ClassVar[str]
    """The hook whose backends can serve this request."""

    dtype: torch.dtype = attrs.field(converter=parse_dtype)
    """Of the activations, in and out."""

    max_rows: int = attrs.field(default=2048, validator=positive)
    """The most tokens that one call may carry, prefill included."""

    @property
    def weight_format(self) -> str | None:
        """None for an operation without a weight matrix."""
        return None

    @property
    def features(self) -> frozenset[str]:
        """What it needs beyond API version 1. Only a backend that declares them all gets it."""
        return frozenset()

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return format_dtype(value) if isinstance(value, torch.dtype) else str(value)

        fields = attrs.asdict(self, recurse=False, filter=lambda f, value: value != f.default)
        return f"{self.op}({', '.join(f'{name}={show(value)}' for name, value in fields.items())})"
