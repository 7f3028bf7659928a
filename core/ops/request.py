"""What every operation's request has in common."""

from typing import Any, ClassVar

import attrs
import torch

from core.errors import require_count
from core.units import format_dtype, parse_dtype


def positive(_record: object, field: "attrs.Attribute[int]", value: int) -> None:
    require_count(field.name, value)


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

    def __str__(self) -> str:
        def show(value: Any) -> str:
            return format_dtype(value) if isinstance(value, torch.dtype) else str(value)

        fields = attrs.asdict(self, recurse=False, filter=lambda f, value: value != f.default)
        return f"{self.op}({', '.join(f'{name}={show(value)}' for name, value in fields.items())})"
