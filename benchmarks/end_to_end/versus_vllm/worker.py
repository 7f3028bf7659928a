"""An engine's process, as the driver sees it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.common.context import ROOT
from benchmarks.end_to_end.versus_vllm.protocol import Outcome, Setup, Work
from core import ArchfitError

_LOG_LINES = 40
_POLL_SECONDS = 0.2


class Worker:
    """The process starts at once. It leads a process group, so that its children end with it."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        setup: Setup,
        log: Path,
    ) -> None:
        self.name, self.has_failed = name, False
        self._log, self._asked_at = log, time.monotonic()
        self._connection, theirs = multiprocessing.Pipe()
        self._connection.send(setup)
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def settings(self, timeout: float) -> dict[str, object]:
        """Wait until the engine has loaded, for at most `timeout` seconds since its start."""
        return dict(self._receive(timeout))

    def run(self, work: Work, timeout: float) -> Outcome:
        self._asked_at = time.monotonic()
        self._connection.send(work)
        outcome: Outcome = self._receive(timeout)
        if [len(reply.tokens) for reply in outcome.replies] != [work.new_tokens] * len(
            work.prompts
        ):
            raise ArchfitError(f"not every prompt got a reply of {work.new_tokens} tokens")
        if outcome.preemptions:
            raise ArchfitError("it preempted a sequence for lack of memory: raise --cache")
        return outcome

    @contextlib.contextmanager
    def retiring_on_failure(self) -> Iterator[None]:
        """A failure is reported and ends this engine, so that the others can go on."""
        try:
            yield
        except (ArchfitError, OSError) as error:
            self.has_failed = True
            self.close()
            lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            print(f"{self.name} FAILED: {error}. Its log ends:", *lines, sep="\n  | ", flush=True)

    def close(self) -> None:
        if self._connection.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._connection.close()

    def _receive(self, timeout: float) -> Any:
        # The process's children may hold the connection open after it has ended.
        while not self._connection.poll(_POLL_SECONDS) and self._process.poll() is None:
            if time.monotonic() > self._asked_at + timeout:
                raise ArchfitError(f"it did not answer within {timeout:g} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll():
                return self._connection.recv()
        raise ArchfitError("its process has ended")
