"""Trying a grammar in a child process, before this one compiles it.

A long chain of references overflows llguidance's stack, and some regexes keep it busy for minutes.
"""

import threading

from core.errors import ArchfitError, summarize
from core.text.process import WorkerError, WorkerProcess

SECONDS = 5.0
"""Ordinary schemas compile in milliseconds, and one with 3,000 properties in under a second."""


class GrammarTrials:
    """Its process is not the tokenizer's, so a slow grammar holds up only other new grammars."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: WorkerProcess | None = None
        self._last_failure = ""

    def survives(self, grammar: str) -> bool:
        """Whether llguidance gets through the grammar, be it valid or not."""
        with self._lock:
            if grammar == self._last_failure:  # Clients try again at once.
                return False
            worker = self._running_worker()
            try:
                worker.call("try_grammar", grammar, SECONDS)
            except WorkerError:
                self._last_failure = grammar
                return False
        return True

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.close()

    def _running_worker(self) -> WorkerProcess:
        if self._worker is None or not self._worker.is_running:
            try:
                self._worker = WorkerProcess({})
                self._worker.info()
            except (OSError, WorkerError) as error:
                problem = f"the process that tries grammars could not start: {summarize(error)}"
                raise ArchfitError(problem) from error
        return self._worker
