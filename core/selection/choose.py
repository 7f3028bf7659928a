"""Picking the winner for a request, by priority or because the user forced it."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from core.errors import ArchfitError
from core.hookspecs import OPS
from core.ops import Request
from core.selection.discovery import Offer, Plugin
from core.selection.judge import Setting, objections


@attrs.frozen
class Rejection:
    offer: Offer
    reasons: tuple[str, ...]


@attrs.frozen(kw_only=True)
class Choice:
    request: Request
    layers: tuple[str, ...]
    winner: Offer
    why: str
    rejected: tuple[Rejection, ...]


class NoBackendError(ArchfitError):
    def __init__(self, problem: str, request: Request, rejected: Sequence[Rejection]) -> None:
        lines = [f"  {r.offer.name}: {'; '.join(r.reasons)}" for r in rejected]
        super().__init__("\n".join([f"{problem} {request}", *lines]))


@attrs.frozen
class Candidates:
    offers: tuple[Offer, ...]
    """Best first."""

    forced: Mapping[str, str]
    """Operation -> a plugin's or a backend's name."""

    @classmethod
    def among(cls, plugins: Sequence[Plugin], force: Mapping[str, str] | str | None) -> Self:
        offers = [offer for plugin in plugins for offer in plugin.offers]
        offers.sort(key=lambda offer: (-offer.backend.priority, offer.name))
        if isinstance(force, str):
            forced = {offer.op: force for offer in offers if _answers_to(offer, force)}
            if not forced:
                raise _not_found(f"cannot force {force!r}", plugins)
            return cls(tuple(offers), forced)
        if not isinstance(force, Mapping | None):
            raise ArchfitError(f"force must be a name, or map operations to names, not {force!r}")
        for op, name in (force or {}).items():
            if op not in OPS:
                raise ArchfitError(f"cannot force {op!r}: the operations are {', '.join(OPS)}")
            if not any(offer.op == op and _answers_to(offer, name) for offer in offers):
                raise _not_found(f"cannot force {name!r} for {op}", plugins)
        return cls(tuple(offers), force or {})

    def choose(self, request: Request, layers: Sequence[str], setting: Setting) -> Choice:
        verdicts = [
            Rejection(offer, tuple(objections(offer.backend, request, setting)))
            for offer in self.offers
            if offer.op == request.op
        ]
        name = self.forced.get(request.op)
        forced = [
            verdict
            for verdict in verdicts
            if _answers_to(verdict.offer, name)
            and request.weight_format in (None, *verdict.offer.backend.formats)
        ]
        running = forced or verdicts
        winner = next((verdict.offer for verdict in running if not verdict.reasons), None)
        if winner is None:
            who = f"{name} was forced, but cannot" if forced else "no backend can"
            raise NoBackendError(f"on {setting.device}, {who} run", request, running)

        if forced:
            why, lost = "forced", f"{winner.name} was forced"
        else:
            alone = sum(not verdict.reasons for verdict in verdicts) == 1
            why = f"the {'only' if alone else 'highest-priority'} backend that can run it"
            lost = f"outranked by {winner.name}"
        rejected = tuple(
            Rejection(verdict.offer, verdict.reasons or (lost,))
            for verdict in verdicts
            if verdict.offer is not winner
        )
        return Choice(
            request=request, layers=tuple(layers), winner=winner, why=why, rejected=rejected
        )


def _answers_to(offer: Offer, name: str | None) -> bool:
    return name in (offer.plugin, offer.name)


def _not_found(problem: str, plugins: Sequence[Plugin]) -> ArchfitError:
    def holdings(plugin: Plugin) -> str:
        offers = ", ".join(f"{offer.name} ({offer.op})" for offer in plugin.offers)
        return offers or f"broken: {plugin.error}"

    lines = [f"  {plugin.name} ({plugin.origin}): {holdings(plugin)}" for plugin in plugins]
    return ArchfitError("\n".join([f"{problem}. These plugins were found:", *lines]))
