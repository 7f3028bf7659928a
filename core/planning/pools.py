"""The pools that a selection's offloaded layers are placed in, and the count of their traffic."""

from collections.abc import Callable

from core.cuda import CAPTURE_LOCK
from core.ops import MoeRequest, Pool, Traffic


class Pools:
    def __init__(self) -> None:
        self._pools: dict[MoeRequest, Pool] = {}
        self._offset = Traffic()
        """What to add to the pools' own counts."""

    def get(self, request: MoeRequest, make: Callable[[], Pool]) -> Pool:
        """Return the request's pool, made on first use.

        Only equal requests share a pool, because only their banks are sure to have one layout.
        """
        if request not in self._pools:
            self._pools[request] = make()
        return self._pools[request]

    def traffic(self) -> Traffic:
        with CAPTURE_LOCK:
            counts = [self._offset, *(pool.traffic() for pool in self._pools.values())]
        return Traffic(*map(sum, zip(*counts, strict=True)))

    def restart_count(self) -> None:
        self._offset = Traffic()
        self._offset = Traffic(*(-count for count in self.traffic()))

    def release(self) -> None:
        """Each pool then lives only as long as its layers. The count stays."""
        self._offset = self.traffic()
        self._pools.clear()
