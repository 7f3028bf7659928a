"""The child's side: pickled calls come in, and lines of JSON go out."""

import json
import os
import pickle
import pkgutil
import queue
import sys
import threading
from typing import Any, NoReturn

import torch

from core.errors import summarize
from core.isolation.steps import Finding

MARK = "\x1earchfit "
"""Starts each of our lines, as they share a pipe with whatever else is printed."""

_NOT_THE_CODES_FAULT = (
    ImportError,
    KeyboardInterrupt,
    MemoryError,
    OSError,
    torch.OutOfMemoryError,
)
_MEMORY_PHRASES = (
    "out of memory",
    "out_of_memory",
    "alloc_failed",
    "cublascreate",
    "can't allocate memory",
)


def serve() -> NoReturn:
    """Until a call fails, after which nothing in this process can be trusted."""
    channel = os.fdopen(os.dup(1), "w", encoding="ascii")

    def send(**message: Any) -> None:
        print(f"\n{MARK}{json.dumps(message)}", file=channel, flush=True)

    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[calls], daemon=True).start()
    try:
        send(result=None)
        while True:
            name, arguments = pickle.loads(calls.get())
            function = pkgutil.resolve_name(name)
            send(result=function(lambda step, phase: send(step=step, phase=phase), *arguments))
    except BaseException as error:  # the code on trial may even call sys.exit()
        is_finding = isinstance(error, Finding)
        send(
            error=str(error) if is_finding else summarize(error),
            is_finding=is_finding,
            may_pass=_may_pass(error),
        )
    os._exit(1)


def _listen(calls: "queue.SimpleQueue[bytes]") -> NoReturn:
    """A closed pipe means that the parent has gone, and then nobody would stop a hang."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _may_pass(error: BaseException | None) -> bool:
    """Whether the same code could succeed another time: with more memory or disk, say."""
    if error is None:
        return False
    return (
        isinstance(error, _NOT_THE_CODES_FAULT)
        or any(phrase in str(error).lower() for phrase in _MEMORY_PHRASES)
        or _may_pass(error.__cause__)
    )
