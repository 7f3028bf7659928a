"""Random prompts of token ids, in which a prefix cache finds nothing to reuse."""

import itertools
import random


class Prompts:
    """A seeded supply. First tokens go through the whole vocabulary before one comes again."""

    def __init__(self, vocabulary: int) -> None:
        self._ids = range(vocabulary)
        self._first = itertools.cycle(self._ids)
        self._random = random.Random(0)

    def one(self, tokens: int) -> list[int]:
        return [next(self._first), *self._random.choices(self._ids, k=tokens - 1)]

    def many(self, count: int, tokens: int) -> list[list[int]]:
        return [self.one(tokens) for _ in range(count)]
