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

_DEFAULT_TIMEOUT = 60.0
"""The seconds without progress that count as a hang. ARCHFIT_VERIFY_TIMEOUT overrides it."""

_BUSY_FACTOR = 10
"""How many times longer a step may take while it keeps the CPU busy, compiling or spinning."""

_MODULES = ("core.selection.select", "core.isolation.child")
"""The child's modules. Selection comes first, so that its imports do not count as a call's own."""

_POLL_SECONDS = 0.25
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")
_MAX_MESSAGE_LENGTH = 400


class ChildError(Exception):
    def __init__(self, message: str, lasting: bool) -> None:
        super().__init__(message)
        self.lasting = lasting
        """Whether the code on trial is to blame, so that trying again would change nothing."""


class Hang(ChildError):
    def __init__(self, message: str, phase: Phase) -> None:
        super().__init__(message, lasting=False)
        self.phase = phase


class Child:
    """Calls functions in a fresh interpreter, one at a time."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._timeout, self._environment = _timeout(), environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._last_output = ""
        self.imported: set[str] = set()
        """The main file of each package that calls have brought in."""

        self.is_wanted = True
        """Another thread can set this to False, to cancel the running call."""

    def call(
        self, function: str, *arguments: Any, on_step: Callable[[str], None] = lambda step: None
    ) -> Any:
        """Run "module:name" on a `Report` and the arguments. A failure ends that process."""
        try:
            if self._process is None:
                self._start()
                self._await(max(self._timeout, _DEFAULT_TIMEOUT), on_step)
            assert self._process is not None
            send(self._process, pickle.dumps((function, arguments)))
            return self._await(self._timeout, on_step)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        with contextlib.suppress(OSError):  # Kill its compilers too, which may have outlived it.
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        # It may be stuck in the driver.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process.wait(_DEFAULT_TIMEOUT)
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
                    self._last_output = ""
                    messages.put(json.loads(line.removeprefix(MARK)))
                elif line.strip():
                    self._last_output = line.strip()
        messages.put(None)

    def _await(self, timeout: float, on_step: Callable[[str], None]) -> Any:
        assert self._process is not None
        step, phase = "starting a child process", Phase.OURS
        start = progress = time.monotonic()
        worked = 0.0
        while time.monotonic() - start < _BUSY_FACTOR * timeout:
            if not self.is_wanted:
                raise ChildError(f"was interrupted while {step}", False)
            try:
                message = self._messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._process.poll() is not None:  # a grandchild holds the pipe open
                    raise self._exit_error(step, phase) from None
                before, worked = worked, self._cpu_seconds()
                if phase != Phase.WAITING and worked - before > 0.1 * _POLL_SECONDS:
                    progress = time.monotonic()
                if time.monotonic() - progress > timeout:
                    raise Hang(f"hung for {timeout:g} s while {step}", phase) from None
                continue
            if message is None:
                raise self._exit_error(step, phase)
            self.imported.update(message.get("imported", ()))
            if "result" in message:
                return message["result"]
            if "error" in message:
                text = message["error"][:_MAX_MESSAGE_LENGTH]
                blamed = message["is_finding"] or phase != Phase.OURS
                text = text if message["is_finding"] else f"raised {text} while {step}"
                raise ChildError(text, lasting=blamed and not message["is_transient"])
            step, phase = message["step"], message["phase"]
            start = progress = time.monotonic()
            on_step(step)
        raise Hang(f"timed out after {_BUSY_FACTOR * timeout:g} s while {step}", phase)

    def _exit_error(self, step: str, phase: Phase) -> ChildError:
        assert self._process is not None
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return ChildError(f"stopped answering while {step}", False)
        names = {number.value: number.name for number in signal.Signals}
        cause = f"exit status {status}" if status >= 0 else names.get(-status, f"signal {-status}")
        output = f": {self._last_output[:_MAX_MESSAGE_LENGTH]}" if self._last_output else ""
        # Other signals come from outside, such as the kernel's when memory runs out.
        lasting = phase != Phase.OURS and (status >= 0 or cause in _FAULTS)
        return ChildError(f"ended the process ({cause}{output}) while {step}", lasting)

    def _cpu_seconds(self) -> float:
        """Return the CPU time of the child and its compilers, whether running or done."""
        assert self._process is not None
        total = 0.0
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(self._process.pid)
            for member in (child, *child.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += sum(member.cpu_times()[:4])
        return total


def _timeout() -> float:
    text = os.environ.get("ARCHFIT_VERIFY_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    raise ArchfitError(f"ARCHFIT_VERIFY_TIMEOUT must be a positive number of seconds, not {text!r}")
