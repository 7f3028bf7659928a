"""Attention layers with the same window form a KV group, which has pages and block tables."""

from collections.abc import Iterator

from core.engine.cache.pool import BlockPool

GIVEN_BACK = -1
"""In a block table, a page that lies before the window."""


class KVGroup:
    def __init__(self, window: int | None, pages: int, page_size: int) -> None:
        self.pool, self._window, self._page_size = BlockPool(pages), window, page_size

    def first_page(self, computed: int) -> int:
        """The first page that is still attended to once so many tokens have been computed."""
        return 0 if self._window is None else max(0, computed + 1 - self._window) // self._page_size

    def resumable(self, keys: list[bytes], most: int) -> Iterator[int]:
        """Yield each number of pages up to `most` at which all that are needed are published."""
        after_gap = 0
        yield 0
        for pages in range(1, most + 1):
            if keys[pages] not in self.pool.published:
                if self._window is None:
                    return
                after_gap = pages
            if not after_gap or after_gap <= self.first_page(pages * self._page_size):
                yield pages
