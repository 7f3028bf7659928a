"""Running the application on uvicorn, until a signal comes or the LLM's process has gone."""

import asyncio
import socket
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

    async def on_tick(self, counter: int) -> bool:
        """Return whether to shut down."""
        return await super().on_tick(counter) or not self._service.llm.is_connected

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies that outlast the drain end with an error in their protocol."""
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._service.cancel_all)
        await super().shutdown(sockets)
