"""Detecting that a rank has gone, whatever this one is waiting for."""

import contextlib
import threading
from datetime import timedelta
from typing import NamedTuple

from core.errors import summarize
from core.ranks.communicators import Communicator, HostCommunicator

HEARTBEAT_TIMEOUT = timedelta(seconds=60)
"""A rank that is silent for this long counts as dead. An exit is noticed at the next beat."""

_HEARTBEAT_SECONDS = 0.25


class Shutdown(NamedTuple):
    reason: str
    is_orderly: bool = False
    """Whether the rank left between two steps, so that no other waits for its tensors."""


class Watchdog:
    """A heartbeat thread on each rank, which tells the others whether its rank is leaving.

    If one fails or falls silent, each thread aborts its rank's `groups`. Nothing else would end a
    wait for NCCL in a replayed graph, which torch's own timeout does not see.
    """

    def __init__(self, groups: list[Communicator]) -> None:
        self.shutdown: Shutdown | None = None
        self._groups, self._heartbeat = groups, HostCommunicator(HEARTBEAT_TIMEOUT)
        self._notice: Shutdown | None = None
        self._is_leaving, self._has_ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="archfit ranks", daemon=True)
        self._thread.start()

    def leave(self, notice: Shutdown) -> Shutdown:
        """Announce a shutdown and wait until all know. Return its cause, perhaps an earlier one."""
        self._notice = self._notice or notice
        self._is_leaving.set()
        self._has_ended.wait()
        return self.shutdown or notice

    def close(self) -> None:
        """Call this after `leave`, and once no graph holds a collective."""
        self._thread.join(HEARTBEAT_TIMEOUT.total_seconds())
        self._heartbeat.close()

    def _run(self) -> None:
        try:
            self.shutdown = shutdown = self._await_notice()
            with contextlib.suppress(RuntimeError):
                self._heartbeat.all_gather_object(
                    None
                )  # No rank may disconnect before all have heard.
        except Exception as error:
            cause = summarize(error)
            self.shutdown = shutdown = Shutdown(f"a rank has died, or does not answer ({cause})")
            self._heartbeat.abort()
        finally:
            self._has_ended.set()
        for group in () if shutdown.is_orderly else self._groups:
            group.abort()

    def _await_notice(self) -> Shutdown:
        while not (notices := list(filter(None, self._heartbeat.all_gather_object(self._notice)))):
            self._is_leaving.wait(_HEARTBEAT_SECONDS)
        return min(notices, key=lambda notice: notice.is_orderly)
