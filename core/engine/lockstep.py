"""The loop of one rank among several, which must all take the same steps."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from core.engine.engine import Engine
from core.engine.feed import Feed
from core.engine.loop import Add, Cancel, Loop, Order, Prepare
from core.engine.sequence import Sequence
from core.engine.submission import Submission
from core.errors import CLOSED, ArchfitError
from core.ranks import Ranks

_IDLE_SECONDS = 0.05
"""Idle loops meet this often too, since a meeting is where a rank says that it is closing."""


class _Added(NamedTuple):
    ids: list[int]
    submissions: list[Submission] | None
    """None for a collective call, whose feeds each rank has made for itself."""


class _Cancelled(NamedTuple):
    id: int


class LockstepLoop(Loop):
    """Before every step the loops meet, and rank 0 tells the others its orders.

    Schedulers that get the same orders before the same step make the same decisions.
    """

    def __init__(
        self, engine: Engine, ranks: Ranks, make_sequence: Callable[[Submission], Sequence]
    ) -> None:
        self._ranks, self._make_sequence = ranks, make_sequence
        self._calling = threading.Lock()
        self._by_id: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()
        """On the other ranks: their feeds, by the ids of rank 0's."""

        super().__init__(engine)

    def submit(self, feed: Feed) -> None:
        if self._ranks.rank:
            raise ArchfitError(f"submit() is rank 0's: rank {self._ranks.rank} calls follow()")
        super().submit(feed)

    def cancel(self, feed: Feed) -> None:
        """Only rank 0 cancels, since the ranks may drop a stream at different times."""
        if self._ranks.rank == 0:
            super().cancel(feed)

    def follow(self) -> None:
        """The loop follows in any case. This only waits for its end, or for a misplaced call."""
        if self._ranks.rank == 0:
            super().follow()
        self.require_own_process()
        try:
            with self._meeting_callers():
                self._ranks.exchange("follow()", None)
        except ArchfitError:
            self._ranks.require_intact()
            if not (self._end or self._ranks.has_shut_down):
                raise

    def _join(self) -> None:
        """The step is not abandoned, since the other ranks would be left waiting in it."""
        self._thread.join()

    @contextlib.contextmanager
    def _agreeing(self, method: str, prepare: Prepare) -> Iterator[list[Feed]]:
        with self._meeting_callers():
            try:
                feeds, must_match = prepare()
            except Exception as error:
                self._ranks.refuse(f"{method}()", error)
                raise
            try:
                self._ranks.require_same(f"{method}()", must_match)
                yield feeds
            except KeyboardInterrupt as interrupt:  # The others may be about to run this call.
                self._ranks.fail(interrupt)
                raise

    @contextlib.contextmanager
    def _meeting_callers(self) -> Iterator[None]:
        self.require_running()
        with self._calling:
            try:
                yield
            except ArchfitError:
                self.require_running()  # If the loop has ended meanwhile, it knows the first cause.
                raise

    def _serve(self) -> None:
        try:
            while (closing := self._meet_and_turn()) is None:
                pass
        except BaseException as error:
            self._ranks.fail(error)
            with contextlib.suppress(Exception):  # a broken device must not hide the cause
                self.engine.close()  # An aborted NCCL waits until its graphs have been freed.
            raise
        if not self._is_stopping:
            raise ArchfitError(f"rank {closing} has closed its LLM")

    def _meet_and_turn(self) -> int | None:
        """Return the first rank that is closing, if any is."""
        is_first = self._ranks.rank == 0
        orders = self._take_orders(_IDLE_SECONDS) if is_first else []
        messages, closing = zip(
            *self._ranks.meet(([_message(order) for order in orders], self._is_stopping)),
            strict=True,
        )
        if any(closing):
            return closing.index(True)
        self._turn(orders if is_first else [o for m in messages[0] if (o := self._order_of(m))])
        return None

    def _order_of(self, message: _Added | _Cancelled) -> Order | None:
        if isinstance(message, _Cancelled):
            feed = self._by_id.get(message.id)
            return Cancel(feed) if feed else None
        if message.submissions is not None:
            order = Add([Feed(each, self._make_sequence(each)) for each in message.submissions])
        # This rank's caller has agreed to the call with rank 0's, so its feeds are on their way.
        elif isinstance(own := self._inbox.get(), Add):
            order = own
        else:
            raise ArchfitError(CLOSED)
        self._by_id.update(zip(message.ids, order.feeds, strict=True))
        return order

    def _step(self) -> list[Sequence]:
        changed = super()._step()
        self._ranks.require_intact()
        return changed


def _message(order: Order) -> _Added | _Cancelled:
    if isinstance(order, Cancel):
        return _Cancelled(order.feed.id)
    submissions = None if order.is_collective else [feed.submission for feed in order.feeds]
    return _Added([feed.id for feed in order.feeds], submissions)
