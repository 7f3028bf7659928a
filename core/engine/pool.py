"""Who holds which KV pages and which state slot."""

import attrs


@attrs.define(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, and then what has been generated."""

    limit: int
    """The length at which it ends."""

    seed: int = 0
    finish_reason: str | None = None


@attrs.define
class Lease:
    slot: int
    pages: list[int] = attrs.field(factory=list)
    cached: int = 0
    """How many of the sequence's tokens have been sent into the caches."""

    last_use: tuple[int, float] = (0, 0.0)
    """By which thread, and when."""


class Pool:
    """The leases are the truth, and the free lists follow from them.

    Every change takes from one place before it gives to the other. An interrupt between the two
    can lose a page but never hand it out twice, and `sweep` finds it again.
    """

    def __init__(self, slots: int, pages: int, page_size: int) -> None:
        self._slots, self._pages, self._page_size = slots, pages, page_size
        self.leases: dict[Sequence, Lease] = {}
        self.sweep()

    def sweep(self) -> None:
        """Take back all that no unfinished sequence holds."""
        self.leases = {s: lease for s, lease in self.leases.items() if not s.finish_reason}
        slots = {lease.slot for lease in self.leases.values()}
        pages = {page for lease in self.leases.values() for page in lease.pages}
        # Low numbers go first: a CPU's pool takes up memory only where it has been touched.
        self.free_slots = [slot for slot in reversed(range(self._slots)) if slot not in slots]
        self.free_pages = [page for page in reversed(range(self._pages)) if page not in pages]

    def reserve(self, sequence: Sequence, tokens: int, leave: int = 0) -> bool:
        """Give the sequence a slot and pages for `tokens`, if `leave` pages then stay free."""
        lease = self.leases.get(sequence)
        missing = -(-tokens // self._page_size) - (len(lease.pages) if lease else 0)
        if missing + leave > len(self.free_pages) or not (lease or self.free_slots):
            return False
        if lease is None:
            lease = self.leases[sequence] = Lease(self.free_slots.pop())
        lease.pages += [self.free_pages.pop() for _ in range(missing)]
        return True

    def release(self, sequence: Sequence) -> None:
        """The sequence keeps its tokens, and computes them again if it goes on."""
        if lease := self.leases.pop(sequence, None):
            self.free_pages += reversed(lease.pages)
            self.free_slots.append(lease.slot)
