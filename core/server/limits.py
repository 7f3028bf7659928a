"""What one request may ask for, and what all of them may hold together."""

import contextlib
import threading

from core.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
BODY_SECONDS = 60.0
MAX_HEADER_BYTES = 64 * 2**10
MAX_ITEMS = 20_000
"""Of messages, of a message's parts, and of the keys of `logit_bias`."""

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_LOGPROBS = 8 * 2**20
"""Of one request's prompts, and again of its replies."""

QUEUED_BYTES = 256 * 2**20
QUEUED_REPLIES = 4096
QUEUED_TOKENS = 16 * 2**20


class Quota:
    """An amount that the unfinished requests share."""

    def __init__(self, most: int, unit: str) -> None:
        self._most, self._unit, self._used = most, unit, 0
        self._lock = threading.Lock()

    def take(self, amount: int, cleanup: contextlib.ExitStack) -> None:
        """Take some until `cleanup` runs."""
        limit = f"{self._most:,} {self._unit}"
        if amount > self._most:
            raise ApiError(f"the request has {amount:,} {self._unit}, and the limit is {limit}")
        with self._lock:
            if self._used + amount > self._most:
                raise ApiError(f"the queue is full, at {limit}", 429, code="rate_limit_exceeded")
            self._used += amount
        cleanup.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        with self._lock:
            self._used -= amount
