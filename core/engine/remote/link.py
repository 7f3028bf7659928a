"""The other process's end: it makes calls, and keeps a copy of each job's feed up to date."""

import itertools
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from core.engine.feed import Feed, Publisher
from core.engine.remote.channel import (
    Answer,
    Call,
    Cancel,
    Channel,
    Greeting,
    Started,
    Update,
    encode,
)
from core.engine.sequence import Sequence
from core.engine.submission import Submission
from core.errors import CLOSED, ArchfitError

_HUNG_UP = "the LLM's process has hung up"


class Link(Publisher):
    def __init__(self, connection: socket.socket) -> None:
        """Wait until the LLM's process hosts the connection."""
        super().__init__()
        self._channel = Channel(connection)
        messages = self._channel.messages()
        if (greeting := next(messages, None)) is None:
            raise ArchfitError(_HUNG_UP)
        self.greeting: Greeting = greeting
        self.end: str | None = None
        """Why no more calls can be made."""

        self._ids, self._lock = itertools.count(), threading.Lock()
        self._calls: dict[int, Future[Any]] = {}
        self._feeds: dict[int, Feed] = {}
        self._thread = threading.Thread(
            target=self._receive, args=(messages,), name="archfit link", daemon=True
        )
        self._thread.start()

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Return what the host's method returns. For a job, that is the copy of its feed."""
        self.require_own_process()
        data = encode(call := Call(next(self._ids), method, arguments, keywords))
        with self._lock:
            if self.end:
                raise ArchfitError(self.end)
            answer = self._calls[call.id] = Future()
        self._channel.send_encoded(data)
        return answer.result()

    def cancel(self, feed: Feed) -> None:
        if not feed.progress.finish_reason:
            self._channel.send(Cancel(feed.id))

    def close(self) -> None:
        if not self.is_forked:
            self.end = self.end or CLOSED
            self._channel.hang_up()
            self._thread.join()

    def _receive(self, messages: Iterator[Answer | Started | list[Update]]) -> None:
        try:
            for message in messages:
                if isinstance(message, Answer):
                    self._resolve(message)
                elif isinstance(message, Started):
                    self._copy_feed(*message)
                else:
                    for update in message:
                        self._apply(update)
        finally:
            self._channel.hang_up()
            with self._lock:
                self.end = self.end or _HUNG_UP
            for answer in self._calls.values():
                answer.set_exception(ArchfitError(self.end))
            for feed in self._feeds.values():
                feed.fail(ArchfitError(self.end))

    def _resolve(self, answer: Answer) -> None:
        if answer.error:
            self._calls.pop(answer.id).set_exception(answer.error)
        else:
            self._calls.pop(answer.id).set_result(answer.result)

    def _copy_feed(self, id: int, submission: Submission) -> None:
        assert submission.params is not None
        sequence = Sequence(list(submission.tokens), self.greeting.max_context, submission.params)
        feed = self._feeds[id] = Feed(submission, sequence, id)
        self._calls.pop(id).set_result(feed)

    def _apply(self, update: Update) -> None:
        feed = self._feeds.pop(update.id) if update.finish_reason else self._feeds[update.id]
        feed.queue_seconds, sequence = update.queue_seconds, feed.sequence
        sequence.cached_tokens = update.cached_tokens
        sequence.tokens += update.tokens
        sequence.logprobs += update.logprobs
        sequence.prompt_logprobs = update.prompt_logprobs or sequence.prompt_logprobs
        sequence.finish_reason = update.finish_reason if update.problem is None else None
        feed.publish()  # A failed reply's last tokens can be read before its error.
        if update.problem is not None:
            feed.fail(ArchfitError(update.problem))
