"""Choosing the drafter. Like the other searches it only makes plans, so it runs no trial."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs

from core.checkpoint.hub import SquashedError
from core.discovery import builtin
from core.discovery.offer import NoBackendError
from core.errors import ArchfitError
from core.models.describe import Blueprint
from core.models.layers import Model
from core.models.speculation import Drafter
from core.ops import GemmRequest
from core.ops.table import OPERATIONS
from core.planning.arrange import Arranger
from core.planning.kv_pools import FIRST_SEQUENCES
from core.planning.memory import OnHost
from core.planning.speculation import DraftOptions
from core.selection.context import find_context, refusals
from core.selection.sizes import Sizes
from core.selection.step import without_frozen_plans
from core.units import format_bytes


class Drafted(NamedTuple):
    """A blueprint with a drafter, and its model at the context and step where searches start."""

    blueprint: Blueprint
    model: Model


Drafters = Mapping[Drafter, Drafted | str]
"""The drafters to try, the best first. One that the checkpoint rules out has the reason."""


def find_drafters(blueprint: Blueprint, plain: Model, options: DraftOptions) -> Drafters:
    """If the user named the drafter, a reason against it is an error."""
    found: dict[Drafter, Drafted | str] = {}
    for drafter in options.drafters:
        try:
            drafted = blueprint.with_drafts(options.speculation(drafter))
            found[drafter] = Drafted(drafted, drafted.like(plain))
        except SquashedError:
            raise
        except ArchfitError as error:
            if not options.is_auto:
                raise ArchfitError(f'speculation="{drafter}" cannot be used: {error}') from error
            found[drafter] = str(error)
    return found


def against_copy(arranger: Arranger) -> str | None:
    """Why the draft head should use the model's own head, and not a 4-bit copy of it."""
    model, device = arranger.model, arranger.chooser.device
    assert model
    assert model.draft_head
    head, copy = model.head.request, model.draft_head.output
    if head.format != "dense":
        return f"it is in {head.format} already"
    if copy is None:
        return f"its {head.in_features} inputs are not whole groups for a 4-bit copy"
    return _against_kernels(arranger, head, copy) if device.is_gpu else "a CPU has no 4-bit kernel"


def _against_kernels(arranger: Arranger, head: GemmRequest, copy: GemmRequest) -> str | None:
    try:
        winners, _ = arranger.chooser.winners({copy: []})
        own = arranger.chooser.winners({head: []})[0][head]
    except NoBackendError as error:
        return f"no kernel takes it or its 4-bit copy: {error}"
    if own.weight_bytes(head, arranger.chooser.device) is not None:
        return (
            f"{own.name} repacks it, and drafts from a 4-bit copy are checked with its plain rows"
        )
    winner = winners[copy]
    if winner.plugin == builtin.NAME:
        return "only the reference backend takes a 4-bit copy"
    if not winner.backend.capturable:
        return f"{winner.name} would take a 4-bit copy, but cannot be captured in a CUDA graph"
    if any(without_frozen_plans(arranger.chooser.device, winners)):
        return f"{winner.name} has no frozen plans for a 4-bit copy"
    return None


def against_sizes(arranger: Arranger) -> str | None:
    """The reason, if a step or the context cannot hold one sequence with all of its drafts."""
    model = arranger.model
    assert model
    assert model.speculation
    rows, drafts = model.speculation.draft_rows, model.speculation.counts[-1]
    for keyword, given, least in (
        ("max_step_tokens", model.max_step_tokens, rows),
        ("max_context", model.max_context, rows + 1),
    ):
        if given < least:
            return (
                f"{drafts} draft(s) need a {keyword} of at least {least}, and it is {given}: "
                "raise that, or lower draft_tokens"
            )
    return None


@attrs.frozen(kw_only=True)
class Baseline:
    """The model without drafts, at the sizes that drafts must leave to it under "auto"."""

    arranger: Arranger
    on_host: OnHost
    """The weights whose room on the device counts as spare."""

    is_context_auto: bool

    def against(self, drafted: Sizes) -> str | None:
        """What the drafts would cost, if that is more than spare memory."""
        try:
            return next(self._objections(drafted), None)
        except ArchfitError as error:
            return str(error)

    def _objections(self, drafted: Sizes) -> Iterator[str]:
        assert self.arranger.model
        context, step = self.arranger.model.max_context, self.arranger.model.max_step_tokens
        arranger = drafted.at(context, step)
        if reason := against_sizes(arranger):
            yield reason
        yield from refusals(self.arranger, arranger)
        yield from self._against_winners(arranger)
        yield from self._against_memory(arranger)
        if self.is_context_auto:  # Where the host shares the memory, the plan may fill only a part.
            found = find_context(functools.partial(drafted.at, step=step), context)
            arranger = drafted.at(context, step, found)
            yield from self._against_memory(arranger)
            if found.context < context:
                yield f"with it the context would stop at {found.context}, and not {context}"
        arranger.arrange()  # Offloaded experts must also fit the host, and the user's moe_pool.

    def _against_winners(self, drafted: Arranger) -> Iterator[str]:
        before, had_graphs = self.arranger.winners(self.on_host.experts)
        after, has_graphs = drafted.winners(self.on_host.experts)
        added = {request: winner for request, winner in after.items() if request not in before}
        if had_graphs and not has_graphs:
            ops = {
                request.op
                for request in added
                if OPERATIONS[request.op].is_in_model_graph
                and all(each.reasons for each in drafted.chooser.rejections(request, True))
            }
            yield f"no backend can run its {' and '.join(sorted(ops)) or 'layers'} in a CUDA graph"
        for winner in without_frozen_plans(drafted.chooser.device, added):
            yield f"{winner.name} has no frozen plans for the shapes that drafts add"

    def _against_memory(self, drafted: Arranger) -> Iterator[str]:
        budget, model = drafted.budget(self.on_host), drafted.model
        assert model
        batch = budget.capped(drafted.max_batch or FIRST_SEQUENCES)
        if (left := budget.after_resume_points(batch)) < 0:
            has_snapshots = drafted.prefix_cache and bool(model.slot_bytes)
            yield (
                f"it lacks {format_bytes(-left)} beside {model.max_context} tokens of context and "
                f"{batch} sequence(s){' with their snapshots' * has_snapshots}"
            )
