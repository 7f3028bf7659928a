"""What the driver and an engine's process say to each other.

vLLM may have an interpreter of its own, so this module needs only the standard library.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Setup(NamedTuple):
    config: Path
    context: int
    sequences: int
    memory_bytes: int
    """For archfit this limits all but the weights, and for vLLM only the cache."""

    step_tokens: int | None = None
    """None stands for the default of the engine's server."""


class Work(NamedTuple):
    prompts: list[list[int]]
    new_tokens: int
    clients: int
    """How many requests are under way at a time."""

    sampling: Mapping[str, Any]
    """Keywords that mean the same to both engines."""


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """Those of the tokens, if the work asked for them."""


class Outcome(NamedTuple):
    replies: list[Reply]
    seconds: float
    preemptions: int
    """How many there have been since the engine started."""


class Engine(Protocol):
    def settings(self) -> dict[str, object]:
        """The versions, the card and the limits, as the running engine has them."""

    def generate(self, work: Work) -> list[Reply]: ...

    def preemptions(self) -> int: ...


def answer_driver(start: Callable[[Setup], Engine]) -> None:
    """Answer a `Setup` with the settings, and then each `Work` with an `Outcome`.

    The process's only argument is the descriptor of its connection.
    """
    threading.Thread(target=_end_with_driver, daemon=True).start()
    # It stays open on an error, or the driver would end this process before the traceback is out.
    driver = Connection(int(sys.argv[1]))
    engine = start(driver.recv())
    driver.send(engine.settings())
    while True:
        try:
            work = driver.recv()
        except (EOFError, ConnectionError):  # Exiting could outrun the thread, and leave children.
            _end_with_driver()
        began = time.perf_counter()
        replies = engine.generate(work)
        seconds = time.perf_counter() - began
        driver.send(Outcome(replies, seconds, engine.preemptions()))


def _end_with_driver() -> None:
    """The driver holds standard input open, so it closes even if the driver is killed."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)
