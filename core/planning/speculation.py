"""What the user asks of speculation, and what the plan makes of that."""

from collections.abc import Mapping
from typing import Self

import attrs

from core.errors import ArchfitError, require_count
from core.models.speculation import Drafter, Speculation
from core.ops.request import MOST_DRAFT_ROWS

_DRAFTERS: dict[str, tuple[Drafter, ...]] = {
    "off": (),
    "auto": ("mtp", "ngram"),
    "mtp": ("mtp",),
    "ngram": ("ngram",),
}
_FIXED_COUNTS = {"mtp": 3, "ngram": 5}
_ADAPTIVE_COUNTS = (1, 2, 3, 5, 7)

_ADAPTIVE_ROWS_EACH = 4
"""The largest batch then gets up to three drafts, and only smaller ones get more."""


@attrs.frozen
class DraftOptions:
    """`select_backends`' keywords `speculation` and `draft_tokens`."""

    mode: str = "off"
    tokens: int | None = None

    @classmethod
    def parse(cls, mode: str, tokens: int | None) -> Self:
        if not isinstance(mode, str) or mode not in _DRAFTERS:
            raise ArchfitError(f"speculation must be one of {', '.join(_DRAFTERS)}, not {mode!r}")
        if tokens is None:
            return cls(mode)
        if (tokens := require_count("draft_tokens", tokens)) >= MOST_DRAFT_ROWS:
            raise ArchfitError(f"draft_tokens must be 1 to {MOST_DRAFT_ROWS - 1}, not {tokens}")
        if mode == "off":
            raise ArchfitError('draft_tokens needs speculation, which is "off"')
        return cls(mode, tokens)

    @property
    def is_auto(self) -> bool:
        return self.mode == "auto"

    @property
    def drafters(self) -> tuple[Drafter, ...]:
        """Those to try, the best first."""
        return _DRAFTERS[self.mode]

    def speculation(self, drafter: Drafter) -> Speculation:
        if not self.is_auto:
            count = self.tokens or _FIXED_COUNTS[drafter]
            return Speculation(
                drafter=drafter, counts=(count,), is_adaptive=False, rows_each=1 + count
            )
        most = self.tokens or _ADAPTIVE_COUNTS[-1]
        counts = (*(count for count in _ADAPTIVE_COUNTS if count < most), most)
        rows_each = min(_ADAPTIVE_ROWS_EACH, 1 + most)
        return Speculation(drafter=drafter, counts=counts, is_adaptive=True, rows_each=rows_each)


@attrs.frozen(kw_only=True)
class DraftDecision:
    """Why the model has the drafter that it has, or none."""

    mode: str = "off"
    passed_over: Mapping[Drafter, str] = attrs.field(factory=dict)
    """The reason against each drafter that "auto" would have preferred."""

    why_full_head: str | None = None
    """For a draft head without a 4-bit copy of the model's head, the reason."""
