"""The keys under which pages and snapshots are published: hashes of all the tokens before them."""

import hashlib
from array import array

_LENGTH_BYTES = 4


class PrefixKeys:
    """The keys of one sequence's prefixes. They are cryptographic, so nobody can forge a match."""

    def __init__(self, tokens: list[int], salt: str | None, page_size: int) -> None:
        """`tokens` is the sequence's own list, which may grow."""
        self._tokens, self._page_size = tokens, page_size
        # Another function than the pages', so that no salt can stand for the middle of a sequence.
        salted = hashlib.blake2s((salt or "").encode(errors="surrogatepass")).digest()
        self._whole_pages = [bytes(_LENGTH_BYTES) + salted]

    def of_pages(self, pages: int) -> list[bytes]:
        """Return a list in which item n is the key of the first n pages, at least up to `pages`."""
        keys, size = self._whole_pages, self._page_size
        for start in range((len(keys) - 1) * size, pages * size, size):
            keys.append(self._chain(keys[-1], start, start + size))
        return keys

    def of_tokens(self, count: int) -> bytes:
        pages, rest = divmod(count, self._page_size)
        key = self.of_pages(pages)[pages]
        return self._chain(key, count - rest, count) if rest else key

    def agree(self, other: "PrefixKeys", count: int) -> bool:
        """Whether both have the same salt and the same first `count` tokens."""
        return self.of_tokens(count) == other.of_tokens(count)

    def _chain(self, before: bytes, start: int, stop: int) -> bytes:
        digest = hashlib.sha256(before + array("i", self._tokens[start:stop]).tobytes()).digest()
        return stop.to_bytes(_LENGTH_BYTES) + digest


def length_of(key: bytes) -> int:
    """The number of tokens that a key stands for."""
    return int.from_bytes(key[:_LENGTH_BYTES])
