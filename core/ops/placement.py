"""Where experts live when the device cannot hold them all. A placement knows no weight format."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs

from core.ops.moe import Moe, MoeRequest
from core.ops.request import Request, positive


@attrs.frozen(kw_only=True)
class PlacementRequest(Request["Placement"]):
    """Any number of MoE layers whose banks are alike."""

    op = "placement"

    experts: int = attrs.field(validator=positive)
    """How many one layer has."""

    top_k: int = attrs.field(validator=positive)


def placement_for(request: MoeRequest) -> PlacementRequest:
    """The request that it takes to offload those experts."""
    return PlacementRequest(
        dtype=request.dtype, max_rows=request.max_rows, experts=request.experts, top_k=request.top_k
    )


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
        """The traffic so far. It waits for the device."""


Placement = Callable[[int], Pool]
"""Makes an empty pool of that many slots, one an expert, and at least one layer's worth."""
