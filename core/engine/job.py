"""What a caller holds: a reply that is under way, and the completions that it gives."""

import asyncio
import math
import queue
from collections.abc import AsyncGenerator, Callable, Iterator
from numbers import Real

import attrs

from core.engine.feed import Feed, Progress, Publisher
from core.engine.logprobs import Logprobs
from core.engine.waker import Waker
from core.errors import ArchfitError
from core.syntax import ToolSyntax
from core.syntax.message import Message
from core.text.decoder import ReplyDecoder
from core.text.token_table import TokenTable


@attrs.frozen
class Completion:
    """What was generated after a prompt or, in a stream, one token of it."""

    text: str
    """The text, without special tokens. It is empty if the checkpoint has no tokenizer."""

    token_ids: list[int]
    """The generated ids, including the stop token."""

    finish_reason: str | None
    """"stop", "length" or "cancelled"; None in every piece of a stream but its last."""

    prompt_tokens: int = attrs.field(default=0, eq=False)
    """The prompt's length. Equal replies to different prompts are equal completions."""

    logprobs: list[Logprobs] | None = None
    """One for each of `token_ids`, if they were asked for."""

    prompt_logprobs: list[Logprobs | None] | None = None
    """One for each token of the prompt, but None for its first. Only a first piece has them."""

    message: Message = attrs.field(default=Message(), eq=False)
    """The text, taken apart into reasoning, content and tool calls."""

    stop_string: str | None = attrs.field(default=None, eq=False)
    """The one of `stop` that has ended the reply, if any has."""

    cached_tokens: int = attrs.field(default=0, eq=False)
    """How many of the prompt's tokens came from the prefix cache."""


class Job:
    """A prompt that the engine is working on. Any thread may read it, as often as it likes."""

    def __init__(
        self, feed: Feed, publisher: Publisher, table: TokenTable, syntax: ToolSyntax, owner: object
    ) -> None:
        self._feed, self._publisher, self._table, self._syntax = feed, publisher, table, syntax
        self._owner = owner  # An LLM stops once nothing refers to it.

    @property
    def queue_seconds(self) -> float | None:
        """How long it waited to join the batch, or None if it has not joined."""
        return self._feed.queue_seconds

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the whole reply. A TimeoutError leaves the job running."""
        self._publisher.require_own_process()
        if not (timeout is None or (isinstance(timeout, Real) and not math.isnan(timeout))):
            raise ArchfitError(f"timeout must be a number of seconds or None, not {timeout!r}")
        if not self._feed.wait(timeout):
            raise TimeoutError(f"the reply was not finished within {timeout} s")
        self._feed.raise_if_failed()
        return self._completion(self._new_decoder(), 0, *self._feed.progress)

    def cancel(self) -> None:
        """End the reply before the next step, without waiting. What it has so far is kept."""
        self._publisher.require_own_process()
        self._publisher.cancel(self._feed)

    def __iter__(self) -> Iterator[Completion]:
        """The reply from its start, a token at a time."""
        changes: queue.SimpleQueue[Progress] = queue.SimpleQueue()
        decoder, shown = self._new_decoder(), 0
        with self._feed.listening(changes.put):
            while True:
                while (piece := self._next_piece(decoder, shown)) is None:
                    changes.get()
                yield piece
                if piece.finish_reason:
                    return
                shown += 1

    def __aiter__(self) -> AsyncGenerator[Completion]:
        return self.paced(lambda: 0)

    async def paced(self, pause: Callable[[], float]) -> AsyncGenerator[Completion]:
        """Iterate in fewer pieces. After each, `pause` gives the seconds to let tokens gather.

        The reply's end cuts a pause short. Without a pause, the next piece is a single token.
        """
        decoder, shown, is_pausing = self._new_decoder(), 0, False
        changed, waker = asyncio.Event(), Waker.of_running_loop()

        def wake(progress: Progress) -> None:
            if progress.finish_reason or not is_pausing:
                waker.set(changed)

        with self._feed.listening(wake):
            seconds = 0.0
            while True:
                while (piece := self._next_piece(decoder, shown, gathers=seconds > 0)) is None:
                    await changed.wait()
                    changed.clear()
                yield piece
                if piece.finish_reason:
                    return
                shown += len(piece.token_ids)
                if (seconds := pause()) > 0 and not self._feed.progress.finish_reason:
                    is_pausing = True
                    changed.clear()
                    timer = asyncio.get_running_loop().call_later(seconds, changed.set)
                    await changed.wait()
                    timer.cancel()
                    is_pausing = False

    def _new_decoder(self) -> ReplyDecoder:
        submission = self._feed.submission
        return ReplyDecoder(
            self._table,
            submission.tokens,
            self._feed.sequence.params.stop,
            submission.thought,
            self._syntax if submission.tools else None,
            submission.tools,
        )

    def _next_piece(
        self, decoder: ReplyDecoder, shown: int, gathers: bool = False
    ) -> Completion | None:
        """Return the next token's piece, or one of all new tokens. None means to wait."""
        self._publisher.require_own_process()
        generated, reason = self._feed.progress
        if shown < generated:
            stop = generated if gathers else shown + 1
            is_last = stop == generated and reason in ("stop", "length")
            return self._completion(decoder, shown, stop, reason if is_last else None)
        if reason:
            self._feed.raise_if_failed()
            return self._completion(decoder, shown, shown, reason)
        return None

    def _completion(
        self, decoder: ReplyDecoder, start: int, stop: int, reason: str | None
    ) -> Completion:
        """Make a completion of the reply's tokens from `start` to `stop`."""
        sequence, params = self._feed.sequence, self._feed.sequence.params
        tokens = sequence.tokens[sequence.prompt_length + start : sequence.prompt_length + stop]
        has_stop_token = reason == "stop" and tokens[-1] in params.stop_token_ids
        has_prompt = params.prompt_logprobs is not None and start == 0 < stop
        text, message = decoder.add(tokens[:-1] if has_stop_token else tokens, reason)
        return Completion(
            text,
            tokens,
            reason,
            prompt_tokens=sequence.prompt_length,
            logprobs=None if params.logprobs is None else sequence.logprobs[start:stop],
            prompt_logprobs=list(sequence.prompt_logprobs) if has_prompt else None,
            message=message,
            stop_string=decoder.stop_string,
            cached_tokens=sequence.cached_tokens or 0,
        )
