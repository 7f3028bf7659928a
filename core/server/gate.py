"""What every request passes through: the checks before it, and the cleanup after it."""

import asyncio
import contextlib
import logging
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.server import limits
from core.server.access import Access
from core.server.errors import ApiError, explain

_UNLOGGED = ("/health", "/metrics")


class Gate:
    """Pure ASGI middleware. It cancels a handler as soon as its client has left.

    A handler puts what it holds on `request.state.cleanup`, which runs however the request ends.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._bytes = limits.Quota(limits.QUEUED_BYTES, "bytes of requests")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with contextlib.ExitStack() as cleanup:
            scope.setdefault("state", {})["cleanup"] = cleanup
            try:
                self._access.check(scope["path"], Headers(scope=scope))
                body = await self._read_body(Request(scope, receive), cleanup)
                await self._handle(scope, body, receive, send_and_note)
            except ClientDisconnect:
                pass
            except Exception as error:
                await explain(error).response(scope)(scope, receive, send_and_note)
        if scope["path"] not in _UNLOGGED:
            logging.getLogger("archfit").info(
                "%s %.100s: %s after %.2f s",
                *(scope["method"], scope["raw_path"].decode("latin-1")),
                *(status or "the client left", time.monotonic() - began),
            )

    async def _read_body(self, request: Request, cleanup: contextlib.ExitStack) -> bytes:
        _require_small(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    _require_small(len(body) + len(chunk))
                    self._bytes.take(len(chunk), cleanup)
                    body += chunk
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {limits.BODY_SECONDS:g} s", 408) from None
        return bytes(body)

    async def _handle(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl calls it a form.

        async def receive_body() -> Message:
            return {"type": "http.request", "body": body}

        handler = asyncio.ensure_future(self._app(scope, receive_body, send))
        left = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait([handler, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            handler.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


def _require_small(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(f"the body is larger than the limit of {limits.MAX_BODY_BYTES:,} bytes", 413)
