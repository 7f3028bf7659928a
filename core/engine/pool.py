"""The allocator of KV pages and recurrent state slots."""

import attrs


@attrs.define(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and then what has been generated."""

    limit: int
    """The total length, prompt included, at which the sequence ends."""

    seed: int = 0
    finish_reason: str | None = None


@attrs.define
class BlockTable:
    """A running sequence's KV pages, and its slot in the recurrent states."""

    slot: int
    pages: list[int] = attrs.field(factory=list)
    computed_tokens: int = 0
    """How many of the sequence's tokens have been scheduled, and so are in the caches."""

    last_use: tuple[int, float] = (0, 0.0)
    """The thread that last scheduled the sequence, and the time at which it did."""


class CachePool:
    """Hands out pages and slots. The free lists can always be rebuilt from the block tables.

    Every change takes from one place before it gives to the other. An interrupt between the two
    can lose a page but never hand it out twice, and `reclaim` finds it again.
    """

    def __init__(self, slots: int, pages: int, page_size: int) -> None:
        self._slots, self._pages, self._page_size = slots, pages, page_size
        self.block_tables: dict[Sequence, BlockTable] = {}
        self.reclaim()

    def reclaim(self) -> None:
        """Rebuild the free lists, freeing everything that no unfinished sequence holds."""
        self.block_tables = {
            s: table for s, table in self.block_tables.items() if not s.finish_reason
        }
        slots = {table.slot for table in self.block_tables.values()}
        pages = {page for table in self.block_tables.values() for page in table.pages}
        # Low numbers go first: on a CPU, the cache takes up memory only where it has been touched.
        self.free_slots = [slot for slot in reversed(range(self._slots)) if slot not in slots]
        self.free_pages = [page for page in reversed(range(self._pages)) if page not in pages]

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
