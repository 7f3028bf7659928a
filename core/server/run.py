"""Running the application on uvicorn, beside the engine's thread, until a signal ends it."""

import asyncio
import gc
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from core.server import limits
from core.server.access import Access
from core.server.app import create_app
from core.server.service import Service

DRAIN_SECONDS = 20
"""How long replies may go on after SIGTERM. torchrun and Kubernetes kill a process after 30."""

_LAST_WORDS_SECONDS = 2
_THREADS = 64  # They mostly wait for the tokenizer or for a grammar's trial.
_IDLE_CONNECTION_SECONDS = 120  # Clients drop theirs sooner, so they never reuse a closing one.
_SWITCH_SECONDS = 0.0002
"""The longest that the engine waits for the GIL, each of the many times in a step."""


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        super().__init__(
            uvicorn.Config(
                create_app(service, access),
                loop="asyncio",
                http="h11",  # httptools has no limit on the size of headers.
                h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
                ws="none",
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                access_log=False,
                log_level="warning",
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS + _LAST_WORDS_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies that outlast the drain end with an error in their protocol."""
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._service.cancel_all)
        await super().shutdown(sockets)


def run(server: Server, listener: socket.socket) -> None:
    """Serve with the whole process, whose signals and interpreter settings this takes over."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # A full collection would walk all of torch's objects, and stall every stream.
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again after the drain.
        signal.signal(number, server.handle_exit)
    server.run([listener])
