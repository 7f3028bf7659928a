"""The server's own process, so that HTTP never takes the GIL from the engine."""

import contextlib
import gc
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import core
from core.isolation.spawn import send, spawn
from core.server.access import Access
from core.server.run import Server
from core.server.service import Service

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SWITCH_SECONDS = 0.0002
"""The longest that the engine or the event loop waits for a thread that checks a request."""


class Settings(NamedTuple):
    name: str
    template_args: Mapping[str, Any]
    access: Access
    log_level: int = logging.INFO


class ServerProcess:
    """Start it before the model loads, since it has imports of its own to do."""

    def __init__(self, listener: socket.socket, settings: Settings) -> None:
        """It takes the listener over, so that the port closes as soon as the server stops."""
        self._connection, theirs = socket.socketpair()
        with listener, theirs:
            sockets = listener.fileno(), theirs.fileno()
            self._process = spawn([__name__], {}, stderr=None, pass_fds=sockets)
        send(self._process, pickle.dumps((sockets, settings)))
        self._is_stopping = False

    def stop_on_signals(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda received, _: self.stop(received))

    def run(self, llm: core.LLM) -> None:
        """Host the server until it ends. This takes over the interpreter's settings."""
        _favor_latency()
        llm.host(self._connection)
        status = self._process.wait()
        # A server that is stopped while it starts dies of the signal.
        if status and not (self._is_stopping and -status in _SIGNALS):
            raise core.ArchfitError(f"the server's process ended with status {status}")

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Let running replies end. After that, SIGINT ends them at once."""
        self._is_stopping = True
        self._process.send_signal(number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._connection, contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


def serve() -> None:
    """The main function of the server's process."""
    sys.stdout = sys.stderr  # Nobody reads the pipe.
    sockets, settings = pickle.load(sys.stdin.buffer)
    listener, connection = (socket.socket(fileno=number) for number in sockets)
    log = logging.getLogger("archfit")
    log.addHandler(logging.StreamHandler())
    log.setLevel(settings.log_level)
    try:
        llm = core.RemoteLLM(connection)
    except core.ArchfitError as error:
        sys.exit(f"error: {error}")
    with llm:
        server = Server(Service(llm, settings.name, settings.template_args), settings.access)
        _favor_latency()
        for number in _SIGNALS:  # uvicorn raises the signal again after the drain.
            signal.signal(number, server.handle_exit)
        server.run([listener])


def _favor_latency() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # A full collection would walk all of torch's objects, and stall every stream.
