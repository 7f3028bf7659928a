"""A limit on how often the server handles a reply's tokens, so that it has time for requests."""

import time

CHUNKS_PER_SECOND = 2500
BURST = 64


class Pacer:
    """Each chunk takes the event loop about 0.1 ms, from decoding its text to writing the socket.

    That hardly depends on its number of tokens. So when all replies together have more tokens than
    the limit, they take turns, and a chunk has all that have come since its reply's last one.
    """

    def __init__(self) -> None:
        self._next_turn = 0.0

    def pause(self) -> float:
        """Take the next turn, and return the seconds until then."""
        now = time.monotonic()
        turn = max(self._next_turn, now - BURST / CHUNKS_PER_SECOND)
        self._next_turn = turn + 1 / CHUNKS_PER_SECOND
        return max(0.0, turn - now)
