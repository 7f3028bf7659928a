"""How a sequence's progress gets from the loop's thread to its readers.

The loop takes no lock here and waits for nobody, so a slow, absent or interrupted reader cannot
hold it up.
"""

import contextlib
import copy
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from core.engine.sequence import Sequence
from core.engine.submission import Submission
from core.errors import ArchfitError

_IDS = itertools.count()
_LONGEST_WAIT = threading.TIMEOUT_MAX / 2  # The clock's reading is added to it.


class Progress(NamedTuple):
    generated: int = 0
    """How many tokens of the reply may be read. The sequence's lists only ever grow."""

    finish_reason: str | None = None


class Feed:
    def __init__(self, submission: Submission, sequence: Sequence) -> None:
        self.id, self.submission, self.sequence = next(_IDS), submission, sequence
        self.progress = Progress()
        self.submitted = time.monotonic()
        self.queue_seconds: float | None = None
        self._error: ArchfitError | None = None
        self._listeners: list[Callable[[Progress], object]] = []

    def publish(self) -> None:
        """Show the readers what the engine has made of the sequence."""
        sequence = self.sequence
        if sequence.finish_reason == "error":
            self.fail(ArchfitError(f"{self.submission.name} failed: {sequence.problem}"))
        else:
            self._announce(Progress(sequence.generated, sequence.finish_reason))

    def fail(self, error: ArchfitError) -> None:
        self._error = error
        self._announce(Progress(self.progress.generated, "error"))

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the sequence to finish, and return whether it has."""
        ends: queue.SimpleQueue[Progress] = queue.SimpleQueue()

        def wake(progress: Progress) -> None:
            if progress.finish_reason:
                ends.put(progress)

        with self.listening(wake), contextlib.suppress(queue.Empty):
            if not self.progress.finish_reason:
                ends.get(timeout=timeout and min(max(timeout, 0), _LONGEST_WAIT))
        return self.progress.finish_reason is not None

    def raise_if_failed(self) -> None:
        if self._error:  # Several threads may raise it, and each gives it a traceback.
            raise copy.copy(self._error) from self._error.__cause__

    @contextlib.contextmanager
    def listening(self, wake: Callable[[Progress], object]) -> Iterator[None]:
        """Have the loop's thread call `wake` after every change."""
        self._listeners.append(wake)
        try:
            yield
        finally:
            self._listeners.remove(wake)

    def _announce(self, progress: Progress) -> None:
        self.progress = progress
        for wake in tuple(self._listeners):
            wake(progress)
