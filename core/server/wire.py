"""Responses as they are sent: JSON, and server-sent events."""

import asyncio
import contextlib
import json
import operator
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_SECONDS = 10.0

# All is ASCII, since some clients split a stream's lines at Unicode's separators too.
# A callable stands for its result, so that a long list of logprobs never exists all at once.
_encode = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=operator.call
).encode

Events = AsyncGenerator[str]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: dict[str, Any]) -> str:
    return f"data: {_encode(data)}\n\n"


def named_event(data: dict[str, Any]) -> str:
    return f"event: {data['type']}\n{event(data)}"


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


class EventStream(Response):
    def __init__(
        self, events: Events, on_error: Callable[[Exception], str], keep_alive: str = ": ping\n\n"
    ) -> None:
        """`keep_alive` is sent now and then, so that no client gives up during a long wait."""
        self._events, self._on_error, self._keep_alive = events, on_error, keep_alive
        self.status_code, self.background = 200, None
        self.media_type = "text/event-stream"
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await write(self._keep_alive)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pings, last = asyncio.create_task(keep_alive()), ""
        try:
            async with contextlib.aclosing(self._events) as events:
                async for text in events:
                    await write(text)
        except Exception as error:
            last = self._on_error(error)
        finally:
            pings.cancel()
        await write(last, more=False)
