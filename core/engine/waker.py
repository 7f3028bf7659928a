"""Waking the readers in an event loop from another thread, many with one system call."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import ClassVar


class Waker:
    """`call_soon_threadsafe` writes to a socket, and so lets go of the GIL.

    A publisher that called it for each reply of a step would have to win the GIL back each time.
    """

    _of_loop: ClassVar[weakref.WeakValueDictionary[int, "Waker"]] = weakref.WeakValueDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._events: deque[asyncio.Event] = deque()
        self._is_scheduled = False

    @classmethod
    def of_running_loop(cls) -> "Waker":
        loop = asyncio.get_running_loop()
        return cls._of_loop.setdefault(id(loop), cls(loop))

    def set(self, event: asyncio.Event) -> None:
        """Have the event set in its loop. Any thread may call this."""
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The event loop has been closed.
                self._loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False  # First, so that an event that comes meanwhile is not missed.
        while self._events:
            self._events.popleft().set()
