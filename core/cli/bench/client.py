"""A client that times streamed replies from any server of OpenAI's /v1/completions."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import attrs

from core.errors import ArchfitError, summarize

_CONNECT_SECONDS = 30
_QUOTED_CHARACTERS = 300


@attrs.frozen
class Reply:
    sent: float
    arrivals: list[float]
    """When each chunk of text came, on the same clock as `sent`."""


@attrs.frozen
class Run:
    seconds: float
    replies: list[Reply]


def _base_url(url: str) -> str:
    """Drop a final /v1, since OpenAI's clients are given the address with it."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = not (parts.query or parts.fragment or "@" in parts.netloc)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_plain:
            return url.rstrip("/").removesuffix("/v1")
    raise ArchfitError("--url takes a plain address such as http://127.0.0.1:8000")


@attrs.frozen
class Client:
    url: str = attrs.field(converter=_base_url)
    api_key: str | None = attrs.field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        key = self.api_key
        if key and not (key.isascii() and key.isprintable() and " " not in key):
            raise ArchfitError("the API key must be ASCII without whitespace")

    def models(self) -> list[str]:
        """Return the names of the server's models, of which there is at least one."""

        async def fetch() -> bytes:
            async with self._session() as session, self._call(session, "models") as response:
                return await response.read()

        body = asyncio.run(fetch())
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if names := [str(model["id"]) for model in json.loads(body)["data"]]:
                return names
        raise ArchfitError(f"{self.url}/v1/models lists no model: {_quote(body)}")

    def run(self, model: str, prompts: list[list[int]], output_tokens: int, clients: int) -> Run:
        """Time the prompts. Each client sends its next one as soon as its last reply has ended."""
        settings = {
            "model": model,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_salt": secrets.token_hex(16),  # No earlier run's prompts are found again.
        }
        bodies = [json.dumps(settings | {"prompt": prompt}).encode() for prompt in prompts]
        return asyncio.run(self._run(iter(bodies), output_tokens, clients))

    async def _run(self, bodies: Iterator[bytes], output_tokens: int, clients: int) -> Run:
        replies: list[Reply] = []

        async def send_in_turn() -> None:
            for body in bodies:
                sent = time.perf_counter()
                async with self._call(session, "completions", body) as response:
                    replies.append(Reply(sent, await _read_stream(response, output_tokens)))

        async with self._session() as session:
            start = time.perf_counter()
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(clients):
                        tasks.create_task(send_in_turn())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            return Run(time.perf_counter() - start, replies)

    def _session(self) -> aiohttp.ClientSession:
        """By default aiohttp would hold back the 101st client, and end a reply after 5 minutes."""
        key = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers={"content-type": "application/json", **key},
        )

    @contextlib.asynccontextmanager
    async def _call(
        self, session: aiohttp.ClientSession, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", f"{self.url}/v1/{path}"
        try:
            async with session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    reason = _reason(await response.read())
                    hint = " (the key is read from ARCHFIT_API_KEY)" * (response.status == 401)
                    raise ArchfitError(f"{url} answered {response.status}: {reason}{hint}")
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ArchfitError(f"no server answers at {self.url}: {error.os_error}") from None
        except aiohttp.ClientResponseError as error:  # Its own text would include the key.
            raise ArchfitError(f"{url} did not answer in HTTP: {error.message}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ArchfitError(f"the connection to {url} broke: {summarize(error)}") from None


async def _read_stream(response: aiohttp.ClientResponse, output_tokens: int) -> list[float]:
    """Return when each chunk of text came. All that has arrived is read at once, which is cheap."""
    arrivals: list[float] = []
    usage, unfinished = None, b""
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (chunk := _parse(line[5:].strip())):
                usage = chunk.get("usage") or usage
                if chunk.get("choices"):
                    arrivals.append(now)
    if not arrivals:
        raise ArchfitError("the server streamed no text: it must support `stream`")
    if not isinstance(usage, dict):
        raise ArchfitError(
            "a reply ended without its usage, so its tokens cannot be counted: it was cut off, "
            "or the server lacks `stream_options.include_usage`"
        )
    if (tokens := usage.get("completion_tokens")) != output_tokens:
        raise ArchfitError(
            f"a reply had {tokens} tokens instead of {output_tokens}: the server's context is too "
            "short, or it lacks `ignore_eos`"
        )
    return arrivals[:output_tokens]  # Some servers add a chunk with only the finish reason.


def _parse(data: bytes) -> dict[str, Any]:
    if data == b"[DONE]":
        return {}
    try:
        chunk = json.loads(data.decode())
    except ValueError:
        chunk = None
    if not isinstance(chunk, dict):
        raise ArchfitError(f"the server streamed something that is no JSON object: {_quote(data)}")
    if chunk.get("error") or chunk.get("object") == "error":
        raise ArchfitError(f"the server failed in the middle of a reply: {_reason(data)}")
    return chunk


def _reason(body: bytes) -> str:
    """Return the message of an error in OpenAI's shape, or else the start of the body."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return _quote(body)


def _quote(body: bytes) -> str:
    return " ".join(body.decode(errors="replace").split())[:_QUOTED_CHARACTERS] or "an empty body"
