"""Where experts live when the device cannot hold them all. A placement knows no weight format."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs

from core.ops.moe import Moe
from core.ops.request import Request, positive


@attrs.frozen(kw_only=True)
class PlacementRequest(Request):
    """Any number of MoE layers whose banks are alike."""

    op = "placement"

    experts: int = attrs.field(validator=positive)
    """Of one layer."""

    top_k: int = attrs.field(validator=positive)


class Traffic(NamedTuple):
    """An expert counts once in a call, however many rows are routed to it."""

    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Pool(Protocol):
    """Room on the device for some of the layers' experts. A layer's first call allocates it."""

    def place(self, moe: Moe) -> Moe:
        """Takes the banks to the host. The result has none, and gives the same bits as `moe`."""

    def traffic(self) -> Traffic:
        """So far. It waits for the device."""


Placement = Callable[[int], Pool]
"""From a number of slots, each for one expert, to an empty pool. One layer's are the fewest."""
