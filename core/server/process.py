"""The server's own process, so that HTTP never takes the GIL from the engine."""

import contextlib
import gc
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Mapping
from concurrent import futures
from typing import Any, NamedTuple, Self

import core
from core import ArchfitError, RemoteLLM
from core.isolation.spawn import send, spawn
from core.server.access import Access
from core.server.run import Server
from core.server.service import Service

_HANDSHAKE = b"."
_SIGNAL_SECONDS = 0.25
_SWITCH_SECONDS = 0.0002
"""The longest that the engine or the event loop waits for a thread that checks a request."""


class Settings(NamedTuple):
    name: str
    template_args: Mapping[str, Any]
    access: Access
    logs_requests: bool = True


class ServerProcess:
    """Create it before the model loads, since it has imports of its own to do meanwhile."""

    def __init__(self, settings: Settings) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            self._process = spawn([__name__], {}, stderr=None, pass_fds=[theirs.fileno()])
            send(self._process, pickle.dumps((theirs.fileno(), settings)))
        self._is_stopping = False

    def hand_over(self, listener: socket.socket) -> None:
        """Wait until it has taken the listener. The port then closes as soon as it stops."""
        with listener, contextlib.suppress(ConnectionError):
            socket.send_fds(self._connection, [_HANDSHAKE], [listener.fileno()])
            if self._connection.recv(len(_HANDSHAKE)):
                return
        raise self._ended()

    def stop_on_signals(self) -> None:
        """The first SIGINT or SIGTERM lets running replies end. A SIGINT after it does not wait."""
        signal.signal(signal.SIGTERM, lambda *_: self.stop())
        signal.signal(signal.SIGINT, lambda *_: self.stop(at_once=self._is_stopping))

    def run(self, llm: core.LLM) -> None:
        """Host the server until it ends. This takes over the interpreter's settings."""
        _favor_latency()
        # Python runs signal handlers in this thread, and only while it is awake. A signal that
        # came just before it began a wait would go unheeded for as long as that lasted.
        with futures.ThreadPoolExecutor(1) as thread:
            hosting = thread.submit(llm.host, self._connection)
            while not hosting.done():
                futures.wait([hosting], _SIGNAL_SECONDS)
        hosting.result()
        status = self._process.wait()
        if status and not (self._is_stopping and -status in (signal.SIGTERM, signal.SIGKILL)):
            raise self._ended()

    def stop(self, at_once: bool = False) -> None:
        self._is_stopping = True
        self._process.send_signal(signal.SIGKILL if at_once else signal.SIGTERM)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._connection, contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _ended(self) -> ArchfitError:
        return ArchfitError(f"the server's process ended with status {self._process.wait()}")


def serve() -> None:
    """The main function of the server's process."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads that pipe.
    descriptor, settings = pickle.load(sys.stdin.buffer)
    connection = socket.socket(fileno=descriptor)
    handshake, listeners, *_ = socket.recv_fds(connection, len(_HANDSHAKE), maxfds=1)
    if not handshake:  # The command has ended before its model was loaded.
        return
    connection.sendall(handshake)
    log = logging.getLogger("archfit")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if settings.logs_requests else logging.WARNING)
    with RemoteLLM(connection) as llm:
        server = Server(Service(llm, settings.name, settings.template_args), settings.access)
        _favor_latency()
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again after draining.
        server.run([socket.socket(fileno=each) for each in listeners])


def _favor_latency() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # A full collection would walk all of torch's objects, and stall every stream.
