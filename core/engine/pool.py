"""The allocator of KV pages and recurrent state slots."""

import attrs

from core.engine.sequence import Sequence


@attrs.define
class BlockTable:
    """A running sequence's KV pages, and its slot in the recurrent states."""

    slot: int
    pages: list[int] = attrs.field(factory=list)
    computed_tokens: int = 0
    """How many of the sequence's tokens have been scheduled, and so are in the caches."""


class CachePool:
    def __init__(self, slots: int, pages: int, page_size: int) -> None:
        self._slots, self.pages, self._page_size = slots, pages, page_size
        self.clear()

    def clear(self) -> None:
        self.block_tables: dict[Sequence, BlockTable] = {}
        # Low numbers go first: on a CPU, the cache takes up memory only where it has been touched.
        self.free_slots = list(reversed(range(self._slots)))
        self.free_pages = list(reversed(range(self.pages)))

    def reserve(self, sequence: Sequence, tokens: int, leave: int = 0) -> bool:
        """Give the sequence a slot and pages for `tokens`, if `leave` pages then stay free."""
        table = self.block_tables.get(sequence)
        missing = -(-tokens // self._page_size) - (len(table.pages) if table else 0)
        if missing + leave > len(self.free_pages) or not (table or self.free_slots):
            return False
        if table is None:
            table = self.block_tables[sequence] = BlockTable(self.free_slots.pop())
        table.pages += [self.free_pages.pop() for _ in range(missing)]
        return True

    def release(self, sequence: Sequence) -> None:
        """Free the sequence's pages and slot. If it continues, its tokens are recomputed."""
        if table := self.block_tables.pop(sequence, None):
            self.free_pages += reversed(table.pages)
            self.free_slots.append(table.slot)
