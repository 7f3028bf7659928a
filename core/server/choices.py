"""The replies to one request, as the event loop reads them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import attrs

import core
from core.server.errors import ApiError
from core.server.metrics import Metrics
from core.server.pacer import Pacer

_Pieces = AsyncGenerator[core.Completion]


@attrs.define(eq=False)
class Choice:
    """One reply. Its counts cover the pieces that have been read, streamed or not."""

    index: int
    prompt: list[int]
    job: core.Job
    metrics: Metrics
    pacer: Pacer
    arrived: float
    parallel_calls: bool
    """Whether it may go on after its first tool call."""

    is_paced: bool = True
    """A reader that must know the very token at which something happens turns this off."""

    tokens: int = 0
    cached_tokens: int = 0
    finish_reason: str | None = None
    """"stop", "tool_calls", or "length", which is also for a call that is left incomplete."""

    stop_string: str | None = None

    _calls_begun: int = 0
    _calls_completed: int = 0
    _first_token: float = 0.0
    _last_token: float = 0.0
    _outcome: str = "abort"

    async def pieces(self) -> _Pieces:
        try:
            async with contextlib.aclosing(self.job.paced(self._pause)) as pieces:
                async for piece in pieces:
                    if piece.finish_reason == "cancelled":
                        raise ApiError("the server is shutting down", 503)
                    if piece.message.tool_calls:
                        piece = self._note_calls(piece)
                    self._note_tokens(len(piece.token_ids))
                    self.cached_tokens = piece.cached_tokens
                    if piece.finish_reason:
                        self.stop_string = piece.stop_string
                        self._finish(piece.finish_reason)
                    yield piece
                    if piece.finish_reason:
                        return
        except core.ArchfitError:
            self._outcome = "error"
            raise

    def close(self) -> None:
        self.job.cancel()
        self.metrics.finished[self._outcome].inc()

    def _pause(self) -> float:
        return self.pacer.pause() if self.is_paced and self.parallel_calls else 0

    def _note_calls(self, piece: core.Completion) -> core.Completion:
        calls = piece.message.tool_calls
        if not self.parallel_calls and (calls[0].is_complete or calls[-1].index):
            self.job.cancel()
            calls = tuple(call for call in calls if call.index == 0)
            message = attrs.evolve(piece.message, tool_calls=calls)
            piece = attrs.evolve(piece, message=message, finish_reason="stop")
        for call in calls:
            self._calls_begun = call.index + 1
            self._calls_completed += call.is_complete
        return piece

    def _note_tokens(self, count: int) -> None:
        now = time.monotonic()
        if self.tokens:
            for _ in range(count):
                self.metrics.between_tokens.observe((now - self._last_token) / count)
        else:
            self.metrics.first_token.observe(now - self.arrived)
            self.metrics.queue_time.observe(self.job.queue_seconds or 0)
            self._first_token = now
        self.tokens, self._last_token = self.tokens + count, now

    def _finish(self, reason: str) -> None:
        self._outcome = self.finish_reason = reason
        if self._calls_completed < self._calls_begun:
            self.finish_reason = "length"
        elif self._calls_begun and reason == "stop":
            self.finish_reason = "tool_calls"
        self.metrics.latency.observe(self._last_token - self.arrived)
        self.metrics.decode_time.observe(self._last_token - self._first_token)
        self.metrics.prompt_length.observe(len(self.prompt))
        self.metrics.reply_length.observe(self.tokens)


async def interleaved(choices: list[Choice]) -> AsyncGenerator[tuple[Choice, core.Completion]]:
    """Give all their pieces as they come. A choice is not read on while its last piece is held."""
    if len(choices) == 1:  # This saves two task switches for each token.
        async for piece in choices[0].pieces():
            yield choices[0], piece
        return
    ready: asyncio.Queue[asyncio.Future[core.Completion | None]] = asyncio.Queue()
    reading: dict[asyncio.Future[core.Completion | None], tuple[Choice, _Pieces]] = {}

    def read_next(choice: Choice, pieces: _Pieces) -> None:
        future = asyncio.ensure_future(anext(pieces, None))
        reading[future] = choice, pieces
        future.add_done_callback(ready.put_nowait)

    for choice in choices:
        read_next(choice, choice.pieces())
    try:
        while reading:
            choice, pieces = reading.pop(future := await ready.get())
            if next_piece := future.result():
                yield choice, next_piece
                read_next(choice, pieces)
    finally:
        for future in reading:
            future.cancel()
        await asyncio.gather(*reading, return_exceptions=True)


async def gathered(choices: list[Choice]) -> list[list[core.Completion]]:
    """Wait for all the pieces of each."""
    pieces: list[list[core.Completion]] = [[] for _ in choices]
    async for choice, piece in interleaved(choices):
        pieces[choice.index].append(piece)
    return pieces
