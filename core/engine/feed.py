"""How a sequence's progress gets from the loop's thread to its readers.

The loop takes no lock here and waits for nobody, so a slow, absent or interrupted reader cannot
hold it up.
"""

import abc
import contextlib
import copy
import itertools
import os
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
    def __init__(self, submission: Submission, sequence: Sequence, id: int | None = None) -> None:
        self.id = next(_IDS) if id is None else id
        self.submission, self.sequence = submission, sequence
        self.progress = Progress()
        self.submitted = time.monotonic()
        self.queue_seconds: float | None = None
        self.error: ArchfitError | None = None
        self._listeners: list[Callable[[Progress], object]] = []

    def publish(self) -> None:
        """Show the readers what the engine has made of the sequence."""
        sequence = self.sequence
        if sequence.finish_reason == "error":
            self.fail(ArchfitError(f"{self.submission.name} failed: {sequence.problem}"))
        else:
            self._announce(Progress(sequence.generated, sequence.finish_reason))

    def fail(self, error: ArchfitError) -> None:
        self.error = error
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
        if self.error:  # Several threads may raise it, and each gives it a traceback.
            raise copy.copy(self.error) from self.error.__cause__

    def listen(self, wake: Callable[[Progress], object]) -> None:
        """Have the publisher's thread call `wake` after every change."""
        self._listeners.append(wake)

    @contextlib.contextmanager
    def listening(self, wake: Callable[[Progress], object]) -> Iterator[None]:
        self.listen(wake)
        try:
            yield
        finally:
            self._listeners.remove(wake)

    def _announce(self, progress: Progress) -> None:
        self.progress = progress
        for wake in tuple(self._listeners):
            wake(progress)


class Publisher(abc.ABC):
    """The thread that writes to feeds: the engine's loop, or a link to one in another process."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @abc.abstractmethod
    def cancel(self, feed: Feed) -> None: ...

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def require_own_process(self) -> None:
        if self.is_forked:
            raise ArchfitError(
                "this LLM belongs to the process that loaded it, and a fork has neither its thread "
                "nor its GPU: load an LLM in the child, and start that with the spawn method"
            )
