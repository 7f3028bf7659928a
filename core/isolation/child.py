"""The child's side: pickled calls come in, and lines of JSON go out."""

import ctypes
import json
import os
import pickle
import pkgutil
import signal
import sys
from typing import Any, NoReturn

import torch

from core.errors import summarize
from core.isolation.steps import Finding

MARK = "\x1earchfit "
"""The prefix of the protocol's lines, which share a pipe with whatever else is printed."""

_PR_SET_PDEATHSIG = 1
_TRANSIENT_ERRORS = (
    ImportError,
    KeyboardInterrupt,
    MemoryError,
    OSError,
    torch.OutOfMemoryError,
)
_MEMORY_PHRASES = ("out of memory", "alloc_failed", "cublascreate", "can't allocate memory")


def serve() -> NoReturn:
    """Answer calls until one fails, after which nothing in this process can be trusted."""
    if sys.platform == "linux":  # Die with the parent, since nobody else would end a hang.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    calls, channel = os.fdopen(os.dup(0), "rb"), _Channel()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        channel.send(result=None)
        while True:
            name, arguments = pickle.load(calls)
            channel.send(result=pkgutil.resolve_name(name)(channel.report, *arguments))
    except BaseException as error:  # the code on trial may even call sys.exit()
        is_finding = isinstance(error, Finding)
        channel.send(
            error=str(error) if is_finding else summarize(error),
            is_finding=is_finding,
            is_transient=_is_transient(error),
        )
    finally:
        os._exit(1)


class _Channel:
    """Sends messages to the parent. Each also lists the packages imported since the last."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w", encoding="ascii")
        self._known = set(sys.modules)

    def report(self, step: str, phase: str) -> None:
        self.send(step=step, phase=phase)

    def send(self, **message: Any) -> None:
        if len(sys.modules) != len(self._known):
            new, self._known = set(sys.modules) - self._known, set(sys.modules)
            tops = (name for name in new - sys.stdlib_module_names if "." not in name)
            files = (getattr(sys.modules.get(name), "__file__", None) for name in tops)
            message["imported"] = [file for file in files if isinstance(file, str)]
        print(f"\n{MARK}{json.dumps(message)}", file=self._pipe, flush=True)


def _is_transient(error: BaseException | None) -> bool:
    """Whether the same code could succeed another time: with more memory or disk, say."""
    if error is None:
        return False
    text = str(error).lower().replace("out_of_memory", "out of memory")
    return (
        isinstance(error, _TRANSIENT_ERRORS)
        or any(phrase in text for phrase in _MEMORY_PHRASES)
        or _is_transient(error.__cause__)
    )
