"""The memory plan: the bytes that must fit, and the sizes of the pools that get the rest."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from core.device import Device
from core.ops import MoeRequest
from core.planning.kv_pools import Pages
from core.planning.offload import Offload

DEFAULT_MAX_BATCH = 32


class OnHost(NamedTuple):
    """Which weights live in pinned host memory."""

    experts: bool = False
    embedding: bool = False


@attrs.frozen(kw_only=True)
class MemoryPlan:
    available_bytes: int
    parts: Mapping[str, int] = attrs.field(factory=dict)
    """The bytes that must fit, by name, with one sequence's KV cache and the smallest pool."""

    weight_bytes: int = 0
    """The size of all weights, on the device or on the host."""

    host_bytes: int = 0
    """The size of the offloaded experts in host memory."""

    host_embedding_bytes: int = 0
    """The size of the embedding table, if that is in host memory."""

    max_batch: int = 0
    snapshots: int = 0
    """The slots of recurrent state beyond `max_batch`, which only the prefix cache uses."""

    snapshot_bytes: int = 0
    group_pages: Pages = (0,)
    """The size of each KV group's pool."""

    spare_kv_bytes: int = 0
    """What the KV pools take beyond one sequence's needs."""

    slots: Mapping[MoeRequest, int] = attrs.field(factory=dict)
    """How many experts the device's pool holds, for each request whose experts are offloaded."""

    pool_bytes: int = 0
    spare_pool_bytes: int = 0
    """What the slots add to the peak, beyond the smallest pool."""

    graph_sizes: tuple[int, ...] = ()
    """The batch sizes at which decode steps are captured."""

    prefill_graph_bytes: int = 0
    """Spare memory given to prefill graphs. If it is 0, steps with prompts are not captured."""

    @property
    def on_host(self) -> OnHost:
        return OnHost(experts=bool(self.slots), embedding=bool(self.host_embedding_bytes))

    @property
    def kv_pages(self) -> int:
        """The pool of the layers that see furthest."""
        return self.group_pages[0]

    @property
    def needed_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def planned_bytes(self) -> int:
        """The most that the engine will hold."""
        spare = self.prefill_graph_bytes + self.spare_kv_bytes + self.spare_pool_bytes
        return self.needed_bytes + self.snapshot_bytes + spare

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.available_bytes


def plan_without_model(available: int, offload: Offload) -> MemoryPlan:
    """Plan the expert pools alone. They do not grow, as the caller's other needs are unknown."""
    if not offload.kinds:
        return MemoryPlan(available_bytes=available)
    return MemoryPlan(
        available_bytes=available,
        parts={"expert pool": offload.least_bytes + offload.workspace_bytes},
        slots=offload.slots(offload.least_bytes),
        pool_bytes=offload.pool_bytes(offload.least_bytes),
    )


def shares_host_memory(device: Device) -> bool:
    return device.unified_memory or not device.is_gpu
