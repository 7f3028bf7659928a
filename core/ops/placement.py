"""Where experts live when the device cannot hold them all. A placement knows no weight format."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs

from core.ops.moe import Moe, MoeRequest
from core.ops.request import Request, positive


@attrs.frozen(kw_only=True)
class PlacementRequest(Request["Placement"]):
    """Offloading for any number of MoE layers whose banks have the same layout."""

    op = "placement"

    experts: int = attrs.field(validator=positive)
    """The number of experts in one layer."""

    top_k: int = attrs.field(validator=positive)


def placement_for(request: MoeRequest) -> PlacementRequest:
    """The placement request for offloading the experts of a MoE request."""
    return PlacementRequest(
        dtype=request.dtype, max_rows=request.max_rows, experts=request.experts, top_k=request.top_k
    )


class Traffic(NamedTuple):
    """A pool's cache statistics. An expert counts once per call, however many rows use it."""

    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Pool(Protocol):
    """Room on the device for some of the layers' experts. A layer's first call allocates it."""

    def place(self, moe: Moe) -> Moe:
        """Move the banks to the host. The result has no banks, and matches `moe` bit for bit."""

    def traffic(self) -> Traffic:
        """The traffic so far. It waits for the device."""


Placement = Callable[[int], Pool]
"""Makes an empty pool of that many slots.

A slot holds one expert, and the pool a layer's or more.
"""
