"""Choosing for all the requests together, since one eager layer makes a whole step eager."""

import attrs

from core.device import Device
from core.discovery.offer import NoBackendError, Rejection, Winners, is_wrapped
from core.discovery.toolchain import needs, shortfalls
from core.ops import MoeRequest, Request
from core.ops.layer_ops import layer_ops_for
from core.ops.placement import placement_for
from core.planning.demand import Demand
from core.selection.choose import Candidates, Choices
from core.selection.judge import Setting, reaches, takes_format
from core.verification.verifier import Verifier


class Chooser:
    def __init__(
        self,
        candidates: Candidates,
        demand: Demand,
        device: Device,
        verifier: Verifier,
        cuda_graphs: bool | None,
    ) -> None:
        """The chooser serves `demand`, and the layer ops and placements that go with it."""
        self.device = device
        self._candidates, self._verifier, self._cuda_graphs = candidates, verifier, cuda_graphs
        self._setting = _setting(device, candidates, demand)

    def choose(self, demand: Demand) -> tuple[Choices, bool]:
        """The choices, and whether they were made for graphs."""
        if self._cuda_graphs is not None or not self.device.is_gpu:
            return self._attempt(demand, bool(self._cuda_graphs))
        try:
            return self._attempt(demand, graphs=True)
        except NoBackendError:
            return self._attempt(demand, graphs=False)

    def winners(self, demand: Demand) -> tuple[Winners, bool]:
        choices, graphs = self.choose(demand)
        return {request: choice.winner for request, choice in choices.items()}, graphs

    def rejections(self, request: Request, graphs: bool) -> tuple[Rejection, ...]:
        """The reasons against each backend that could be picked, without picking one."""
        setting = attrs.evolve(self._setting, cuda_graphs=graphs)
        verdicts = self._candidates.rejections(request, setting, self._verifier)
        forced = [v for v in verdicts if self._candidates.is_forced(v.offer, request)]
        return tuple(forced or verdicts)

    def _attempt(self, demand: Demand, graphs: bool) -> tuple[Choices, bool]:
        choose, verifier = self._candidates.choose, self._verifier
        setting = attrs.evolve(self._setting, cuda_graphs=graphs)
        choices = {r: choose(r, names, setting, verifier) for r, names in demand.items()}
        for request, choice in list(choices.items()):
            around = layer_ops_for(request)
            if is_wrapped(choice.winner.backend, request) and around not in choices:
                choices[around] = choose(around, [], setting, verifier)
        return choices, graphs


def _setting(device: Device, candidates: Candidates, demand: Demand) -> Setting:
    """Check the toolchains of the backends that could be of use.

    The others are skipped, because checking a toolchain can mean loading it.
    """
    placements = (placement_for(request) for request in demand if isinstance(request, MoeRequest))
    wanted = [*demand, *map(layer_ops_for, demand), *placements]
    required = {
        need
        for offer in candidates.offers
        if device.is_here  # A plan for another machine only lists what that will need.
        and reaches(offer.backend, device)
        and any(r.op == offer.op and takes_format(offer.backend, r) for r in wanted)
        for need in needs(offer.backend, device)
    }
    unmet = {need: found for need in required if (found := tuple(shortfalls(need, device)))}
    return Setting(device=device, cuda_graphs=False, shortfalls=unmet)
