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
from core.model.layers import Model
from core.ranks import Ranks
from core.selection.selection import Selection


class LockstepEngine(Engine):
    """Each rank has its own scheduler. They decide alike, since neither a clock nor the garbage
    collector has a say, and the ranks compare every call and every step before they take it.
    """

    def __init__(self, selection: Selection, model: Model, read: Read, ranks: Ranks) -> None:
        self._ranks = ranks
        super().__init__(selection, model, read)

    @contextlib.contextmanager
    def agreeing(self, method: str) -> Iterator[dict[str, object]]:
        facts: dict[str, object] = {}
        with self.lock:
            self._require_open()
            try:
                yield facts
            except Exception as error:
                self._ranks.refuse(f"{method}()", error)
                raise
            self._ranks.require_same(f"{method}()", facts)

    def generate(
        self, sequences: list[Sequence], sampling: Sampling, patience: float = 0
    ) -> Generator[Step]:
        """Without patience, which would take a clock."""
        return self._in_step(super().generate(sequences, sampling), self._ranks.exchanges)

    def logits(self, tokens: list[int]) -> Tensor:
        with self._turn(f"the logits of tokens with the hash {hash(tuple(tokens))}"):
            return super().logits(tokens)

    def _in_step(self, steps: Generator[Step], call: int) -> Generator[Step]:
        with contextlib.closing(steps):
            for number in itertools.count():
                with self._turn(f"step {number} of call {call}"):
                    step = next(steps, None)
                if step is None:
                    return
                yield step

    @contextlib.contextmanager
    def _turn(self, doing: str) -> Iterator[None]:
        """A failure on one rank is the end of all. So is another turn: it ends another stream."""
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

    def _abandon(self, sequences: list[Sequence]) -> None:
        """Ranks may drop a stream at different times, so its lease stays until it is needed."""
