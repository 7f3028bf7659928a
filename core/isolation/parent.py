"""The parent's side: starting a child, and telling its work from a hang."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import psutil

from core.errors import ArchfitError
from core.isolation.child import MARK
from core.isolation.spawn import send, spawn
from core.isolation.steps import Phase

_PATIENCE = 60.0
"""Seconds without progress that make a hang. ARCHFIT_VERIFY_TIMEOUT sets others."""

_BUSY_FACTOR = 10
"""How much longer a step may take that keeps the CPU busy. It may be compiling, or spinning."""

_MODULES = ("core.selection.select", "core.isolation.child")
"""What selection imports comes first, so that it does not count as a call's own import."""

_POLL_SECONDS = 0.25
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")
_LONGEST_MESSAGE = 400


class ChildError(Exception):
    def __init__(self, message: str, lasting: bool) -> None:
        super().__init__(message)
        self.lasting = lasting
        """Whether the code on trial is to blame, so that trying again would change nothing."""


class Hang(ChildError):
    def __init__(self, message: str) -> None:
        super().__init__(message, lasting=False)


class Child:
    """Calls functions in a fresh interpreter, one at a time."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._patience, self._environment = _patience(), environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._last_words = ""
        self.imported: set[str] = set()
        """The main file of each package that calls have brought in."""

        self.is_wanted = True
        """Another thread can clear this, to end a call."""

    def call(
        self, function: str, *arguments: Any, on_step: Callable[[str], None] = lambda step: None
    ) -> Any:
        """Run "module:name" on a `Report` and the arguments. A failure ends that process."""
        try:
            if self._process is None:
                self._start()
                self._await(max(self._patience, _PATIENCE), on_step)
            assert self._process is not None
            send(self._process, pickle.dumps((function, arguments)))
            return self._await(self._patience, on_step)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        with contextlib.suppress(OSError):  # with its compilers, which may have outlived it
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # stuck in the driver
            process.wait(_PATIENCE)
            assert process.stdin is not None
            process.stdin.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        try:
            self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            environment = {"TMPDIR": self._scratch.name, **self._environment}
            self._process = spawn(_MODULES, environment, stderr=subprocess.STDOUT)
        except OSError as error:
            raise ChildError(f"no child process could be started ({error})", False) from error
        reader = (self._process.stdout, self._messages)
        threading.Thread(target=self._read, args=reader, daemon=True).start()

    def _read(self, pipe: Any, messages: "queue.SimpleQueue[dict[str, Any] | None]") -> None:
        with pipe:
            for raw in pipe:
                line = raw.decode(errors="replace").rstrip("\r\n")
                if line.startswith(MARK):
                    self._last_words = ""
                    messages.put(json.loads(line.removeprefix(MARK)))
                elif line.strip():
                    self._last_words = line.strip()
        messages.put(None)

    def _await(self, patience: float, on_step: Callable[[str], None]) -> Any:
        assert self._process is not None
        step, phase = "starting a child process", Phase.OURS
        start = progress = time.monotonic()
        worked = 0.0
        while time.monotonic() - start < _BUSY_FACTOR * patience:
            if not self.is_wanted:
                raise ChildError(f"was interrupted while {step}", False)
            try:
                message = self._messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._process.poll() is not None:  # a grandchild holds the pipe open
                    raise self._death(step, phase) from None
                before, worked = worked, self._cpu_seconds()
                if phase != Phase.WAITING and worked - before > 0.1 * _POLL_SECONDS:
                    progress = time.monotonic()
                if time.monotonic() - progress > patience:
                    raise Hang(f"hung for {patience:g} s while {step}") from None
                continue
            if message is None:
                raise self._death(step, phase)
            self.imported.update(message.get("imported", ()))
            if "result" in message:
                return message["result"]
            if "error" in message:
                text = message["error"][:_LONGEST_MESSAGE]
                blamed = message["is_finding"] or phase != Phase.OURS
                text = text if message["is_finding"] else f"raised {text} while {step}"
                raise ChildError(text, lasting=blamed and not message["may_pass"])
            step, phase = message["step"], message["phase"]
            start = progress = time.monotonic()
            on_step(step)
        raise Hang(f"timed out after {_BUSY_FACTOR * patience:g} s while {step}")

    def _death(self, step: str, phase: Phase) -> ChildError:
        assert self._process is not None
        try:
            status = self._process.wait(self._patience)
        except subprocess.TimeoutExpired:
            return ChildError(f"stopped answering while {step}", False)
        names = {number.value: number.name for number in signal.Signals}
        cause = f"exit status {status}" if status >= 0 else names.get(-status, f"signal {-status}")
        said = f": {self._last_words[:_LONGEST_MESSAGE]}" if self._last_words else ""
        # Other signals come from outside, such as the kernel's when memory runs out.
        lasting = phase != Phase.OURS and (status >= 0 or cause in _FAULTS)
        return ChildError(f"ended the process ({cause}{said}) while {step}", lasting)

    def _cpu_seconds(self) -> float:
        """Of the child and its compilers, running or done."""
        assert self._process is not None
        total = 0.0
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(self._process.pid)
            for member in (child, *child.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += sum(member.cpu_times()[:4])
        return total


def _patience() -> float:
    text = os.environ.get("ARCHFIT_VERIFY_TIMEOUT") or str(_PATIENCE)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    raise ArchfitError(f"ARCHFIT_VERIFY_TIMEOUT must be a positive number of seconds, not {text!r}")
