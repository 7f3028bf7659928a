"""The LLM's end: it answers calls, and sends on the tokens of their jobs."""

import queue
import socket
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs

from core.engine.feed import Feed
from core.engine.loop import Loop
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
from core.errors import ArchfitError, PromptTooLong

_THREADS = 256
"""More than the server has callers, so that a health check never queues behind the tokenizer."""


@attrs.define
class _Relayed:
    feed: Feed
    sent: int = 0
    """How many of the reply's tokens the other side has."""


class Host:
    def __init__(
        self, connection: socket.socket, loop: Loop, methods: Mapping[str, Callable[..., Any]]
    ) -> None:
        """If a method returns a feed, that is submitted to the loop."""
        self._channel, self._loop, self._methods = Channel(connection), loop, methods
        self._jobs: dict[int, _Relayed] = {}
        self._changed: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def run(self, greeting: Greeting) -> None:
        """Answer until the other side hangs up, and then cancel what it has left running."""
        threads = ThreadPoolExecutor(_THREADS, "archfit host")
        relay = threading.Thread(target=self._relay, name="archfit relay", daemon=True)
        relay.start()
        try:
            self._channel.send(greeting)
            for message in self._channel.messages():
                if not isinstance(message, Cancel):
                    threads.submit(self._answer, message)
                elif job := self._jobs.get(message.id):
                    self._loop.cancel(job.feed)
        finally:
            self._channel.hang_up()
            self._changed.put(None)
            relay.join()
            threads.shutdown(cancel_futures=True)
            for job in self._jobs.values():
                self._loop.cancel(job.feed)

    def _answer(self, call: Call) -> None:
        try:
            result = self._methods[call.method](*call.arguments, **call.keywords)
            if isinstance(result, Feed):
                self._start(call.id, result)
            else:
                self._channel.send(Answer(call.id, result))
        except BaseException as error:  # Rust may panic, and the caller must not wait for ever.
            self._channel.send(Answer(call.id, error=_portable(error)))

    def _start(self, id: int, feed: Feed) -> None:
        """The answer goes out after the job has started, and before its first update."""
        answer = encode(Started(id, attrs.evolve(feed.submission, grammar=None)))
        self._loop.submit(feed)
        self._jobs[id] = _Relayed(feed)
        self._channel.send_encoded(answer)
        feed.listen(lambda _: self._changed.put(id))
        self._changed.put(id)

    def _relay(self) -> None:
        """Send all changes that have come as one message, which is usually a whole step's."""
        try:
            while True:
                ids = [self._changed.get()]
                ids += [self._changed.get() for _ in range(self._changed.qsize())]
                if None in ids:
                    return
                self._channel.send([self._update(i) for i in dict.fromkeys(ids) if i in self._jobs])
        finally:
            self._channel.hang_up()

    def _update(self, id: int) -> Update:
        job = self._jobs[id]
        feed, sequence, start = job.feed, job.feed.sequence, job.sent
        job.sent, reason = feed.progress
        if reason:
            del self._jobs[id]
        return Update(
            id,
            sequence.tokens[sequence.prompt_length + start : sequence.prompt_length + job.sent],
            sequence.logprobs[start : job.sent],
            sequence.prompt_logprobs if start == 0 < job.sent else None,
            sequence.cached_tokens,
            feed.queue_seconds,
            reason,
            str(feed.error) if reason == "error" else None,
        )


def _portable(error: BaseException) -> Exception:
    """Return the error as one of the kinds that are sure to survive pickling."""
    for kind in (PromptTooLong, ArchfitError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError("in the LLM's process:\n" + "".join(traceback.format_exception(error)))
