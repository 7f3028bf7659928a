"""Noticing that a rank has gone, whatever this one is waiting for."""

import contextlib
import threading
from datetime import timedelta
from typing import NamedTuple

from core.errors import summarize
from core.ranks.links import HostLink, Link

SILENCE = timedelta(seconds=60)
"""After which a rank counts as dead. A process that ends is missed at the next beat."""

_BEAT_SECONDS = 0.25


class Ending(NamedTuple):
    reason: str
    is_orderly: bool = False
    """Whether the rank left between two steps, so that no other waits for its tensors."""


class Watch:
    """A thread on each rank, which tells the others at every beat whether its rank is leaving.

    If one fails or falls silent, each thread cuts its rank's `links`. Nothing else would end a
    wait for NCCL in a replayed graph, which torch's own timeout does not see.
    """

    def __init__(self, links: list[Link]) -> None:
        self.ending: Ending | None = None
        self._links, self._pulse = links, HostLink(SILENCE)
        self._farewell: Ending | None = None
        self._is_leaving, self._has_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="archfit ranks", daemon=True)
        self._thread.start()

    def leave(self, farewell: Ending) -> Ending:
        """Waits until the others know. Gives what ended the watch, perhaps an earlier cause."""
        self._farewell = self._farewell or farewell
        self._is_leaving.set()
        self._has_ended.wait()
        return self.ending or farewell

    def close(self) -> None:
        """After `leave`, and once no graph holds a collective."""
        self._thread.join(SILENCE.total_seconds())
        self._pulse.close()

    def _run(self) -> None:
        try:
            self.ending = ending = self._await_farewell()
            with contextlib.suppress(RuntimeError):
                self._pulse.swap(None)  # so that nobody hangs up before all have heard it
        except Exception as error:
            cause = summarize(error)
            self.ending = ending = Ending(f"a rank has died, or does not answer ({cause})")
            self._pulse.cut()
        finally:
            self._has_ended.set()
        for link in () if ending.is_orderly else self._links:
            link.cut()

    def _await_farewell(self) -> Ending:
        while not (farewells := list(filter(None, self._pulse.swap(self._farewell)))):
            self._is_leaving.wait(_BEAT_SECONDS)
        return min(farewells, key=lambda farewell: farewell.is_orderly)
