"""What the verifier needs of a drafter. Drafts can change the speed, and never a token."""

from typing import Protocol

from torch import Tensor

from core.engine.scheduler import Step
from core.ops import Batch


class Drafter(Protocol):
    """`draft` and `absorb` are captured in graphs, and the other two run on the host.

    A batch is that of the first KV group. `rows` are its sequences' sampler rows, by which a
    drafter keeps what it knows of them. All padding shares one more row.
    """

    def prepare(self, step: Step) -> None:
        """Upload what the drafts of this step need."""

    def draft(self, newest: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        """Guess the tokens after each sequence's newest: int64 [sequences, draft_rows - 1]."""

    def absorb(
        self, sampled: Tensor, accepted: Tensor, hidden: Tensor, rows: Tensor, batch: Batch
    ) -> None:
        """Take in a step with drafts.

        Of `sampled` [sequences, draft_rows], each sequence keeps 1 + `accepted` tokens.
        """

    def follow(self, step: Step, sampled: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Take in a step without drafts. `hidden` and `batch` may end with padding."""
