"""What the user asks of a model's experts, and where the plan puts them."""

from collections.abc import Mapping
from typing import Self

import attrs

from core.discovery.offer import Rejection
from core.errors import ArchfitError
from core.ops import PlacementRequest
from core.units import parse_bytes

_MODES = ("auto", "fused", "offload")


@attrs.frozen
class ExpertOptions:
    """`select_backends`' keywords `moe_backend` and `moe_pool`."""

    mode: str
    pool: int | None

    @classmethod
    def parse(cls, mode: str, pool: int | str | None) -> Self:
        if mode not in _MODES:
            raise ArchfitError(f"moe_backend must be one of {', '.join(_MODES)}, not {mode!r}")
        return cls(mode, None if pool is None else parse_bytes("moe_pool", pool))


@attrs.frozen(kw_only=True)
class ExpertPlacement:
    is_offloaded: bool
    why: str
    passed_over: Mapping[PlacementRequest, tuple[Rejection, ...]] = attrs.field(factory=dict)
    """The placement backends that resident experts do not need. One with no reasons could run."""

    @property
    def name(self) -> str:
        return "offload" if self.is_offloaded else "resident"

    def __str__(self) -> str:
        return f"experts are {'offloaded' if self.is_offloaded else 'resident'}: {self.why}"
