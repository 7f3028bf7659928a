"""The outcome of selecting: what was chosen and why, and the way to build it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, overload

import attrs
import torch

from core import ops
from core.device import Device
from core.device.allocation import explaining_shortage
from core.errors import ArchfitError, printable, summarize
from core.model.layers import Model
from core.ops.attention import wrap_attention
from core.ops.gemm import wrap_gemm
from core.ops.weights import Weight
from core.ranks import Ranks
from core.selection import report
from core.selection.choose import Choice
from core.selection.demand import glue_for, placement_for
from core.selection.discovery import Plugin
from core.selection.judge import as_served
from core.selection.memory import MemoryPlan
from core.selection.placement import Decision
from core.selection.pools import Pools

_WEIGHTS: dict[str, Any] = {
    "gemm": ops.GemmWeights,
    "attention": ops.AttentionWeights,
    "recurrence": ops.RecurrenceWeights,
    "moe": ops.MoeWeights,
}


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Selection:
    device: Device
    cuda_graphs: bool
    """Whether graphs are wanted, and everything chosen can be captured."""

    choices: Mapping[ops.Request, Choice]
    memory: MemoryPlan
    memory_limit: int | None
    """The user's, if it is below what is free."""

    experts: Decision | None
    """Where they live and why, if there are any."""

    model: Model | None
    ranks: Ranks | None
    """Those that have agreed on it. A plan for several ranks has none, and is that of the first."""

    broken_plugins: tuple[Plugin, ...]
    notes: tuple[str, ...]
    pools: Pools = attrs.field(factory=Pools, init=False)

    @overload
    def build(self, request: ops.GemmRequest, weights: ops.GemmWeights[Weight]) -> ops.Gemm: ...
    @overload
    def build(
        self, request: ops.AttentionRequest, weights: ops.AttentionWeights
    ) -> ops.Attention: ...
    @overload
    def build(
        self, request: ops.RecurrenceRequest, weights: ops.RecurrenceWeights
    ) -> ops.Recurrence: ...
    @overload
    def build(self, request: ops.MoeRequest, weights: ops.MoeWeights[Weight]) -> ops.Moe: ...
    @overload
    def build(self, request: ops.PlacementRequest) -> ops.Placement: ...
    @overload
    def build(self, request: ops.LayerOpsRequest) -> ops.LayerOps: ...
    @overload
    def build(self, request: ops.LoadRequest) -> ops.Load: ...
    def build(self, request: ops.Request, weights: Any = None) -> Any:
        """Hand weights that are on the device to the request's winner, and return its operation.

        Offloaded experts are copied to the host, and share a pool with the request's other layers.
        """
        if request not in self.choices:
            raise ArchfitError(f"{request} is not among the requests that were selected for")
        device = self.device.torch_device
        if record := _WEIGHTS.get(request.op):
            if not isinstance(weights, record):
                raise ArchfitError(f"{request.op} takes {record.__name__}, not {type(weights)}")
            weights.check(request, device)
        winner = self.choices[request].winner
        served = as_served(winner.backend, request)
        with self._building(request):
            built = winner.build(
                served, weights if served is request else weights.plain(), self.device
            )
        if isinstance(request, ops.MoeRequest) and request in self.memory.slots:
            return self._place(request, built)
        if served is request:
            return built
        wrap: Any = wrap_gemm if request.op == "gemm" else wrap_attention
        return wrap(built, request, weights, self.build(glue_for(request)))

    def traffic(self) -> ops.Traffic | None:
        """The offloaded experts' so far, or None if none are. It waits for the device."""
        return self.pools.traffic() if self.memory.slots else None

    def to_dict(self) -> dict[str, Any]:
        return report.as_dict(self)

    def __str__(self) -> str:
        return printable(report.as_text(self))

    __repr__ = __str__

    def _place(self, request: ops.MoeRequest, moe: ops.Moe) -> ops.Moe:
        placement, slots = placement_for(request), self.memory.slots[request]
        with self._building(placement):
            return self.pools.get(request, lambda: self.build(placement)(slots)).place(moe)

    @contextlib.contextmanager
    def _building(self, request: ops.Request) -> Iterator[None]:
        """On the device, with a failure laid at the winner's door."""
        device, winner = self.device.torch_device, self.choices[request].winner
        try:
            place = torch.cuda.device(device) if self.device.is_gpu else contextlib.nullcontext()
            with explaining_shortage(device), place:
                yield
        except ArchfitError:
            raise
        except (Exception, SystemExit) as error:
            problem = f"{winner.name} failed to build {request}: {summarize(error)}"
            raise ArchfitError(problem) from error
