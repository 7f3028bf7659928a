"""The thread that owns the engine. Other threads send it orders, and read their feeds."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from core.engine.engine import Engine
from core.engine.feed import Feed, Publisher
from core.engine.sequence import Sequence
from core.errors import CLOSED, ArchfitError, drop_tracebacks, summarize

Prepared = tuple[list[Feed], dict[str, object]]
"""A checked call's feeds, and those of its arguments that must be equal on all ranks."""

Prepare = Callable[[], Prepared]


class Add(NamedTuple):
    feeds: list[Feed]
    """They join together, so that one call is always batched in the same way."""

    is_collective: bool = False
    """Whether every rank has made this call, or only rank 0."""


class Cancel(NamedTuple):
    feed: Feed


Order = Add | Cancel


class Loop(Publisher):
    """Takes the orders that have come, steps the engine, publishes, and starts over."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        # A SimpleQueue may be written to by the garbage collector, in the middle of anything.
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._arriving: set[Feed] = set()
        self._feeds: dict[Sequence, Feed] = {}
        self._queued: deque[Feed] = deque()
        """Those that have yet to join the batch for the first time."""

        self._is_stopping = False
        self._end: str | None = None
        """Why the loop has ended."""

        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="archfit engine", daemon=True)
        self._thread.start()

    def require_running(self) -> None:
        self.require_own_process()
        if self._end:
            raise ArchfitError(self._end)

    @contextlib.contextmanager
    def collective(self, method: str, prepare: Prepare) -> Iterator[list[Feed]]:
        """Start a call that every rank makes. Leaving the block cancels what is unfinished."""
        feeds: list[Feed] = []
        try:
            with self._agreeing(method, prepare) as feeds:
                self._add(Add(feeds, is_collective=True))
            yield feeds
        finally:
            for feed in feeds:
                self.cancel(feed)

    def submit(self, feed: Feed) -> None:
        self._add(Add([feed]))

    def cancel(self, feed: Feed) -> None:
        if not feed.progress.finish_reason:
            self._inbox.put(Cancel(feed))

    def follow(self) -> None:
        raise ArchfitError("follow() is for the ranks after the first of a tensor_parallel LLM")

    def stats(self) -> dict[str, int]:
        self.require_own_process()
        scheduler, counts = self.engine.scheduler, self.engine.counts
        waiting = len(scheduler.waiting)
        return {
            "steps": counts["steps"],
            "running": max(0, len(self._feeds) - waiting),
            "waiting": waiting + len(self._arriving),
            "used_kv_pages": scheduler.cache.used_pages,
            "kv_pages": scheduler.cache.layout.pages[0],
            "preemptions": scheduler.preemptions,
            "prompt_tokens": counts["prompt_tokens"],
            "cached_tokens": scheduler.cached_tokens,
            "generated_tokens": counts["generated_tokens"],
            "drafted_tokens": counts["drafted_tokens"],
            "accepted_tokens": counts["accepted_tokens"],
        }

    def stop(self) -> None:
        """End the thread. Unfinished jobs fail."""
        self._is_stopping = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread and not self.is_forked:
            self._join()

    def _join(self) -> None:
        """Ctrl-C has to wait too: Python aborts if it exits while the thread is inside torch."""
        self.engine.abandon()
        interrupt = None
        while not self._has_ended.is_set():
            try:
                self._has_ended.wait()  # An interrupted `join` takes the thread for dead.
            except KeyboardInterrupt as error:
                interrupt = error
        self._thread.join()
        if interrupt:
            raise interrupt

    @contextlib.contextmanager
    def _agreeing(self, method: str, prepare: Prepare) -> Iterator[list[Feed]]:
        self.require_running()
        yield prepare()[0]

    def _add(self, order: Add) -> None:
        self._arriving.update(order.feeds)
        self._inbox.put(order)
        if self._end:  # The loop sets this before it fails its feeds, so it may have missed these.
            self._arriving.difference_update(order.feeds)
            raise ArchfitError(self._end)

    def _run(self) -> None:
        end = ArchfitError(CLOSED)
        try:
            self.engine.adopt_thread()
            self._serve()
        except BaseException as error:
            end = _explain(error)
        self._end = str(end)
        self._has_ended.set()
        while self._arriving:
            with contextlib.suppress(KeyError):  # A caller has just taken the last one back.
                self._arriving.pop().fail(end)
        self._fail_running(end)

    def _serve(self) -> None:
        while not self._is_stopping:
            try:
                self._turn(self._take_orders(timeout=None))
            except BaseException as error:  # A plugin may call sys.exit, and Rust may panic.
                self._fail_running(_explain(error))
                self.engine.require_usable_device()

    def _take_orders(self, timeout: float | None) -> list[Order]:
        """Take all that have come. An idle loop waits for the first."""
        orders = []
        with contextlib.suppress(queue.Empty):
            orders.append(self._inbox.get(block=not self.engine.is_busy, timeout=timeout))
            orders += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [order for order in orders if order is not None]

    def _turn(self, orders: list[Order]) -> None:
        changed = []
        for order in orders:
            if isinstance(order, Add):
                for feed in order.feeds:
                    self._feeds[feed.sequence] = feed
                    self._queued.append(feed)
                    self._arriving.discard(feed)
                    self.engine.add(feed.sequence)
            else:
                self._arriving.discard(order.feed)  # Ctrl-C may have come before its `Add`.
                self.engine.cancel(order.feed.sequence)
                changed.append(order.feed.sequence)
        self._publish(changed)
        now = time.monotonic()
        step = self._step() if self.engine.is_busy else []
        while self._queued and self._queued[0].sequence not in self.engine.scheduler.waiting:
            feed = self._queued.popleft()
            if not feed.progress.finish_reason:
                feed.queue_seconds = now - feed.submitted
        self._publish(step)

    def _step(self) -> list[Sequence]:
        """Step the engine, and return the sequences that may have changed."""
        step = self.engine.step()
        return step.sequences if step else []

    def _publish(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if feed := self._feeds.get(sequence):
                if sequence.finish_reason:
                    del self._feeds[sequence]
                feed.publish()

    def _fail_running(self, error: ArchfitError) -> None:
        feeds, self._feeds = self._feeds, {}
        self._queued.clear()
        self.engine.clear()
        for feed in feeds.values():
            feed.fail(error)


def _explain(error: BaseException) -> ArchfitError:
    """The error for the jobs that an exception in the loop ends."""
    drop_tracebacks(error)
    if isinstance(error, ArchfitError):
        return error
    explained = ArchfitError(f"the engine failed with {summarize(error)}")
    explained.__cause__ = error
    return explained
