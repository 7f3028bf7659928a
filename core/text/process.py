"""The parent's end of the tokenizer's process, which `worker.py` runs."""

import contextlib
import pickle
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

from core.isolation.spawn import send, spawn
from core.text.worker import READY, TokenizerInfo

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class WorkerError(Exception):
    """A failure in the worker. It says what went wrong, and the caller adds what it was doing."""


class WorkerTimeout(WorkerError):
    pass


class WorkerProcess:
    """The tokenizer's process, which loads at once. Call `info` first, and one method at a time.

    Without files it has no tokenizer, and can only try grammars.
    """

    def __init__(self, files: dict[str, bytes]) -> None:
        with contextlib.ExitStack() as stack:
            self._copies = tempfile.TemporaryDirectory(prefix="archfit-")
            stack.enter_context(self._copies)
            for name, content in files.items():
                (path := Path(self._copies.name, name)).parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._process = spawn(["core.text.worker"], _ENVIRONMENT, stderr=self._log)
            stack.callback(_end, self._process)
            send(
                self._process,
                pickle.dumps(("load", (self._copies.name,)) if files else ("ready", ())),
            )
            self.close = weakref.finalize(self, stack.pop_all().close)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def info(self) -> TokenizerInfo:
        """Wait until the tokenizer has loaded, and return what the parent needs of it."""
        try:
            for line in self._process.stdout or ():
                if line.endswith(READY):
                    break
            info: TokenizerInfo = self._answer()
        except BaseException:
            self.close()
            raise
        self._copies.cleanup()
        return info

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            send(self._process, pickle.dumps((method, arguments)))
            return self._answer()
        except WorkerError:
            raise
        except BaseException:  # Otherwise the next call would get this one's answer.
            self.close()
            raise

    def _answer(self) -> Any:
        assert self._process.stdout is not None
        try:
            result, problem = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._exit_error() from None
        if problem is not None:
            raise WorkerError(problem)
        return result

    def _exit_error(self) -> WorkerError:
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        if any(line.startswith("Timeout (") for line in lines):  # faulthandler prints this.
            return WorkerTimeout()
        return WorkerError(f"its process ended with status {status}: {' '.join(lines[-1:])}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
        process.kill()
