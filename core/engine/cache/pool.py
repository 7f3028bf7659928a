"""An allocator that counts references, and keeps what is no longer used until it needs the room."""

from collections import OrderedDict


class BlockPool:
    """Numbered blocks of one kind: KV pages, or slots of recurrent state.

    A block that is published under a key can be found again. When nobody uses it, it is idle: it
    keeps its contents, and yet is as available as a free one. The one idle for longest goes first,
    but those that were released as expendable go before all others.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        # Low numbers go first: on a CPU, the cache takes up memory only where it has been touched.
        self._free = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._expendable: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, bytes] = {}
        self.published: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def is_idle(self, block: int) -> bool:
        return block in self._idle

    def take(self) -> int:
        """Return a block for the caller alone. One must be available."""
        if not self._free:
            self._withdraw(next(iter(self._expendable or self._idle)))
        return self.share(self._free.pop())

    def share(self, block: int) -> int:
        self._users[block] += 1
        if block in self._idle:
            self._end_idling(block)
        return block

    def release(self, block: int, is_expendable: bool = False) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        if block in self._keys:
            self._idle[block] = None
            if is_expendable:
                self._expendable[block] = None
        else:
            self._free.append(block)

    def touch(self, block: int) -> None:
        """Make a published block the last to be evicted."""
        self.release(self.share(block))

    def publish(self, block: int, key: bytes) -> None:
        """Publish a block that is in use. It replaces any other, which would be evicted sooner."""
        if (other := self.published.get(key)) != block:
            if other is not None:
                self._withdraw(other)
            self._keys[block], self.published[key] = key, block

    def withdraw_all(self) -> None:
        for block in list(self._keys):
            self._withdraw(block)

    def _withdraw(self, block: int) -> None:
        del self.published[self._keys.pop(block)]
        if block in self._idle:
            self._end_idling(block)
            self._free.append(block)

    def _end_idling(self, block: int) -> None:
        del self._idle[block]
        self._expendable.pop(block, None)
