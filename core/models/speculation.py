"""How a model speculates: which drafter it has, and how many drafts a step may verify."""

from typing import Literal

import attrs

Drafter = Literal["mtp", "ngram"]


@attrs.frozen(kw_only=True)
class Speculation:
    drafter: Drafter
    counts: tuple[int, ...]
    """The numbers of drafts that a step may give each of its sequences, in ascending order."""

    is_adaptive: bool
    """Whether the engine chooses among them, or none. If not, it takes the most that fit."""

    rows_each: int
    """The largest step with drafts has this many rows for each sequence of the largest batch."""

    @property
    def draft_rows(self) -> int:
        """The most rows that one sequence has: its newest token, and the drafts."""
        return 1 + self.counts[-1]

    def most_rows(self, max_batch: int, step_tokens: int) -> int:
        """The rows of the largest step with drafts, padding included."""
        return min(max(max_batch * self.rows_each, self.draft_rows), step_tokens)
