"""The engine of one rank among several, which must all take the same steps."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

from torch import Tensor

from core.checkpoint.parameters import Read
from core.engine.engine import Engine
from core.engine.pool import Sequence
from core.engine.sampling import Sampling
from core.engine.scheduler import Step
from core.models.layers import Model
from core.ranks import Ranks
from core.selection.selection import Selection


class LockstepEngine(Engine):
    """An engine whose scheduler makes the same decisions as those of the other ranks.

    Neither a clock nor the garbage collector affects a decision, and the ranks compare every call
    and every step before they run it.
    """

    def __init__(self, selection: Selection, model: Model, read: Read, ranks: Ranks) -> None:
        self._ranks = ranks
        super().__init__(selection, model, read)

    @contextlib.contextmanager
    def checking_arguments(self, method: str) -> Iterator[dict[str, object]]:
        must_match: dict[str, object] = {}
        with self.lock:
            self._require_open()
            try:
                yield must_match
            except Exception as error:
                self._ranks.refuse(f"{method}()", error)
                raise
            self._ranks.require_same(f"{method}()", must_match)

    def generate(
        self, sequences: list[Sequence], sampling: Sampling, preempt_after: float = 0
    ) -> Generator[Step]:
        """Ignore `preempt_after`, since the ranks' clocks differ and would make them diverge."""
        return self._in_lockstep(super().generate(sequences, sampling), self._ranks.exchanges)

    def logits(self, tokens: list[int]) -> Tensor:
        with self._collective(f"the logits of tokens with the hash {hash(tuple(tokens))}"):
            return super().logits(tokens)

    def _in_lockstep(self, steps: Generator[Step], call: int) -> Generator[Step]:
        with contextlib.closing(steps):
            for number in itertools.count():
                with self._collective(f"step {number} of call {call}"):
                    step = next(steps, None)
                if step is None:
                    return
                yield step

    @contextlib.contextmanager
    def _collective(self, doing: str) -> Iterator[None]:
        """Check that all ranks are `doing` the same, and close the engine if one fails or differs.

        Ranks that advance different streams count as a failure, since one stream's step may preempt
        another stream.
        """
        with self.lock:
            self._require_open()
            try:
                self._ranks.exchange(doing, None)
                yield
                self._ranks.require_intact()
            except BaseException as error:
                self._ranks.fail(error)
                with contextlib.suppress(Exception):  # a broken device must not hide the cause
                    self.close()
                raise

    def _abort(self, sequences: list[Sequence]) -> None:
        """Do nothing. Ranks may drop a stream at different times, so it stays until preempted."""
