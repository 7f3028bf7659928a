"""The sizes of offloaded experts: their banks on the host, and their pools on the device."""

from typing import Self

import attrs

from core.device import Device
from core.discovery.offer import Winners
from core.errors import ArchfitError
from core.ops import MoeRequest
from core.ops.placement import placement_for
from core.planning import footprint
from core.planning.demand import Demand
from core.units import format_bytes


@attrs.frozen(kw_only=True)
class _Kind:
    """The layers that make one request. Their banks are alike, so they share a pool."""

    request: MoeRequest
    layers: int
    layer_bytes: int


@attrs.frozen(kw_only=True)
class Offload:
    """The sizes of offloaded experts. The defaults describe resident experts, which have none."""

    kinds: tuple[_Kind, ...] = ()
    host_bytes: int = 0
    least_bytes: int = 0
    """The pools' smallest total size: one layer's experts for each, or what the user asked for."""

    most_bytes: int = 0
    workspace_bytes: int = 0

    @classmethod
    def of(cls, demand: Demand, winners: Winners, device: Device, pool: int | None) -> Self:
        """Work out the sizes. `pool` is the size that the user set, if any."""
        requests = [request for request in winners if isinstance(request, MoeRequest)]
        sizes = {request: footprint.bank_bytes(request, winners, device) for request in requests}
        least = sum(sizes.values())
        if pool is not None and pool < least:
            raise ArchfitError(
                f"moe_pool is {format_bytes(pool)}, and must hold one layer's experts: "
                f"{format_bytes(least)}, or {least} bytes"
            )
        # Hand-made requests do not list their layers, so assume enough of them to fill the pool.
        enough = -(-(pool or least) // least)
        kinds = tuple(
            _Kind(request=request, layers=len(demand[request]) or enough, layer_bytes=size)
            for request, size in sizes.items()
        )
        whole = sum(kind.layers * kind.layer_bytes for kind in kinds)
        placements = map(placement_for, requests)
        return cls(
            kinds=kinds,
            host_bytes=sum(len(demand[request]) * size for request, size in sizes.items()),
            least_bytes=min(whole, pool or least),
            most_bytes=min(whole, pool or whole),
            workspace_bytes=sum(footprint.workspace_bytes(r, winners, device) for r in placements),
        )

    def slots(self, budget: int) -> dict[MoeRequest, int]:
        """Divide `budget` bytes into slots.

        Each pool gets one layer's experts, and the same fraction of its other layers' experts.
        """
        spare = budget - sum(kind.layer_bytes for kind in self.kinds)
        others = max(1, sum((kind.layers - 1) * kind.layer_bytes for kind in self.kinds))
        return {
            k.request: k.request.experts + (k.layers - 1) * k.request.experts * spare // others
            for k in self.kinds
        }

    def pool_bytes(self, budget: int) -> int:
        """The memory that `slots(budget)` take."""
        slots = self.slots(budget)
        return sum(slots[k.request] * k.layer_bytes // k.request.experts for k in self.kinds)
