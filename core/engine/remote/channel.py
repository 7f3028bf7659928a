"""The messages between an LLM's process and a `RemoteLLM`, and the socket that carries them."""

import contextlib
import pickle
import socket
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from core.engine.logprobs import Logprobs
from core.engine.submission import Submission
from core.errors import ArchfitError, summarize
from core.syntax import ToolSyntax
from core.text.worker import TokenizerInfo


class Greeting(NamedTuple):
    """The host's first message: all that the other side can then answer by itself."""

    max_context: int
    vocabulary: int
    sampling_defaults: dict[str, Any]
    tokenizer: TokenizerInfo
    syntax: ToolSyntax


class Call(NamedTuple):
    id: int
    """A job has the id of the call that submitted it."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Cancel(NamedTuple):
    id: int


class Answer(NamedTuple):
    id: int
    result: Any = None
    error: Exception | None = None


class Started(NamedTuple):
    """The answer to a call that has submitted a job."""

    id: int
    submission: Submission


class Update(NamedTuple):
    """What a job has gained since its last update. The host sends lists of these."""

    id: int
    tokens: list[int]
    logprobs: list[Logprobs]
    prompt_logprobs: list[Logprobs | None] | None
    cached_tokens: int | None
    queue_seconds: float | None
    finish_reason: str | None
    problem: str | None


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()

    def send(self, message: object) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        # If the other side has gone, the receiving thread finds that out and deals with it.
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(data)

    def messages(self) -> Iterator[Any]:
        """Yield what arrives, until either side hangs up."""
        ends = (EOFError, pickle.UnpicklingError, ConnectionError)  # It may end in mid-message.
        with self._connection.makefile("rb") as stream, contextlib.suppress(*ends):
            while True:
                yield pickle.load(stream)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)


def encode(message: object) -> bytes:
    try:
        return pickle.dumps(message)
    except RecursionError:
        raise ArchfitError("the input is nested too deeply") from None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArchfitError(f"this cannot be sent to another process: {summarize(error)}") from None
