"""Choosing, planning and verifying in rounds, until every winner has passed."""

import functools
import operator
from types import MappingProxyType
from typing import NamedTuple

import attrs

from core.device import Device
from core.discovery import builtin
from core.errors import ArchfitError
from core.models.describe import Blueprint
from core.models.layers import Model
from core.ops import AttentionRequest
from core.planning.arrange import Arrangement, Arranger
from core.planning.demand import Demand, model_demand
from core.planning.experts import ExpertOptions
from core.planning.memory import MemoryPlan
from core.planning.speculation import DraftDecision, DraftOptions
from core.ranks import Ranks
from core.selection import agreement
from core.selection.choose import Candidates, Choice, Choices
from core.selection.chooser import Chooser
from core.selection.context import FIRST_CONTEXT, Found, find_context
from core.selection.drafter import Baseline, Drafted, Drafters, against_copy, against_sizes
from core.selection.sizes import MakeArranger, Sizes
from core.selection.step import first_step, larger_plans
from core.verification.verifier import Verifier, describe


class Workload(NamedTuple):
    """What backends are selected for. Under "auto", it has the small context and the usual step."""

    demand: Demand
    model: Model | None = None
    blueprint: Blueprint | None = None
    drafters: Drafters = MappingProxyType({})
    """The drafters to try. The fields above describe the model without one."""

    @property
    def possible_demand(self) -> Demand:
        """Its requests with any of the drafters, or with none."""
        models = (each.model for each in self.drafters.values() if isinstance(each, Drafted))
        return functools.reduce(operator.or_, map(model_demand, models), self.demand)


@attrs.frozen(kw_only=True)
class Rounds:
    workload: Workload
    is_context_auto: bool
    is_step_auto: bool
    device: Device
    available: int
    max_batch: int | None
    prefix_cache: bool
    expert_options: ExpertOptions
    draft_options: DraftOptions
    verifier: Verifier
    verify: str
    ranks: Ranks | None

    def settle(
        self, candidates: Candidates, cuda_graphs: bool | None
    ) -> tuple[Choices, Arrangement]:
        """The choices and the plan, which with several ranks are the same on all of them."""
        if self.ranks:
            return agreement.settle(self.ranks, self._verified, candidates, cuda_graphs)
        return self._verified(candidates, cuda_graphs)

    def _verified(
        self, candidates: Candidates, cuda_graphs: bool | None
    ) -> tuple[Choices, Arrangement]:
        demand, model = self.workload.possible_demand, self.workload.model
        usual, may_grow = model.max_step_tokens if model else 0, True
        while True:  # A failed round rules out a winner, or else the larger steps.
            if self.is_context_auto:
                candidates = _at_any_context(candidates, self.verifier, usual)
            chooser = Chooser(candidates, demand, self.device, self.verifier, cuda_graphs)
            arranger = functools.partial(self._arranger, chooser, candidates, cuda_graphs)
            # Plan first, so that nobody waits for trials of a model that does not fit.
            plan = self._plan(arranger, may_grow)
            choices, graphs = chooser.choose(plan.demand)
            choices = self._verify(choices, graphs)
            failures = (self.verifier.failures(c.winner, r, graphs) for r, c in choices.items())
            has_failed = any(failures)
            if self.ranks and (self.is_context_auto or self.is_step_auto or self.workload.drafters):
                has_failed = agreement.on_any(self.ranks, has_failed)  # They plan again together.
            if not has_failed:
                return choices, plan
            # A winner that fails at a larger step keeps its place if it passes at the usual one.
            may_grow = plan.model is None or plan.model.max_step_tokens <= usual

    def _plan(self, make: MakeArranger, may_grow: bool) -> Arrangement:
        """Plan at the first step, with its context, and then spend what is left on a larger one."""
        demand, model, blueprint, drafters = self.workload
        if model is None or blueprint is None:
            return make(model, demand).arrange()
        context, step = model.max_context, model.max_step_tokens
        sizes, drafts = Sizes(blueprint, model, make), DraftDecision(mode=self.draft_options.mode)
        found, notes = None, list[str]()
        is_drafter_named = bool(drafters) and not self.draft_options.is_auto

        if is_drafter_named:
            (named,) = drafters.values()
            assert isinstance(named, Drafted)
            sizes, drafts = self._with_drafter(named, make, drafts)
        if self.is_step_auto:
            step = self._least(first_step(functools.partial(sizes.at, context), self.max_batch))
            if step < model.max_step_tokens:
                notes.append(
                    f'max_step_tokens="auto" stops at {step}, which slows long prompts: the '
                    "memory, the backends or the frozen plans allow no more"
                )
        if self.draft_options.is_auto:
            sizes, drafts = self._choose_drafter(sizes, context, step, make, drafts)
        elif is_drafter_named and (problem := against_sizes(sizes.at(context, step))):
            raise ArchfitError(problem)
        if self.is_context_auto:
            found = self._find_context(sizes, step, blueprint.description.max_context)
            context = found.context
            notes += [found.note] if found.note else []
        at_step = functools.partial(sizes.at, context, found=found)
        plan = attrs.evolve(at_step(step).arrange(), drafts=drafts, notes=tuple(notes))
        if not (self.is_step_auto and may_grow):
            return plan
        larger = larger_plans(plan, at_step(step), at_step)
        return [plan, *larger][self._least(len(larger))]  # the largest that every rank has

    def _find_context(self, sizes: Sizes, step: int, longest: int) -> Found:
        """The longest context that every rank can have."""
        at_context = functools.partial(sizes.at, step=step)
        found = find_context(at_context, longest)
        if (agreed := self._least(found.context)) == found.context:
            return found
        # The shorter context may leave this rank room for its embedding table.
        return find_context(at_context, agreed)._replace(context=agreed)

    def _choose_drafter(
        self, plain: Sizes, context: int, step: int, make: MakeArranger, drafts: DraftDecision
    ) -> tuple[Sizes, DraftDecision]:
        """The first drafter that every rank can have at no cost but spare memory, if any."""
        arranger = plain.at(context, step)
        memory = arranger.arrange().memory
        on_host = memory.on_host
        if self.is_context_auto:  # The embedding's room may buy a longer context, so drafts first.
            longest = min(FIRST_CONTEXT, plain.blueprint.description.max_context)
            context = self._find_context(plain, step, longest).context
            on_host = arranger.roomiest(memory)
        baseline = Baseline(
            arranger=plain.at(context, step), on_host=on_host, is_context_auto=self.is_context_auto
        )
        for drafter, drafted in self.workload.drafters.items():
            if not (reason := self._agreed(drafted if isinstance(drafted, str) else None)):
                assert isinstance(drafted, Drafted)
                sizes, decision = self._with_drafter(drafted, make, drafts)
                if not (reason := self._agreed(baseline.against(sizes))):
                    return sizes, decision
            drafts = attrs.evolve(drafts, passed_over={**drafts.passed_over, drafter: reason})
        return plain, drafts

    def _with_drafter(
        self, drafted: Drafted, make: MakeArranger, drafts: DraftDecision
    ) -> tuple[Sizes, DraftDecision]:
        """A draft head keeps its 4-bit copy of the head only if every rank has a kernel for it."""
        sizes = Sizes(*drafted, make)
        if drafted.model.draft_head and (reason := self._agreed(against_copy(sizes.first))):
            blueprint = drafted.blueprint.with_full_head()
            sizes = Sizes(blueprint, blueprint.like(drafted.model), make)
            drafts = attrs.evolve(drafts, why_full_head=reason)
        return sizes, drafts

    def _agreed(self, reason: str | None) -> str | None:
        return agreement.first_reason(self.ranks, reason) if self.ranks else reason

    def _least(self, value: int) -> int:
        return agreement.least(self.ranks, value) if self.ranks else value

    def _arranger(
        self,
        chooser: Chooser,
        candidates: Candidates,
        cuda_graphs: bool | None,
        model: Model | None,
        demand: Demand,
    ) -> Arranger:
        def in_awq(group: int) -> MemoryPlan | None:
            if model is None or (blueprint := self.workload.blueprint) is None:
                return None
            if model.speculation:
                drafted = self.workload.drafters[model.speculation.drafter]
                assert isinstance(drafted, Drafted)
                blueprint = drafted.blueprint
            try:
                small = blueprint.in_awq(group).like(model)
                needs = model_demand(small)
                other = Chooser(candidates, needs, self.device, self.verifier, cuda_graphs)
                return (
                    attrs.evolve(plain, chooser=other, demand=needs, model=small).arrange().memory
                )
            except ArchfitError:
                return None

        plain = Arranger(
            options=self.expert_options,
            chooser=chooser,
            demand=demand,
            model=model,
            available=self.available,
            max_batch=self.max_batch,
            prefix_cache=self.prefix_cache,
            ranks_on_host=self.ranks.on_host if self.ranks else 1,
            in_awq=lambda group: None,
        )
        return attrs.evolve(plain, in_awq=in_awq)

    def _verify(self, choices: Choices, graphs: bool) -> Choices:
        """Try the winners that need it, and record why each is trusted if it passes."""
        device, verifier, mode = self.device, self.verifier, self.verify

        def basis(choice: Choice) -> str | None:
            if choice.winner.plugin == builtin.NAME:  # The others are verified against these.
                return None
            if mode != "always" and device.arch in choice.winner.backend.tested_on:
                return "tested"
            return "skipped" if mode == "never" else "verified" if device.is_here else "pending"

        marked = {
            r: attrs.evolve(choice, verification=basis(choice)) for r, choice in choices.items()
        }
        if device.is_here and mode != "never":
            # A failure that `archfit check` found counts against a tested backend too.
            for status, act in (("tested", verifier.recall), ("verified", verifier.settle)):
                due = [choice for choice in marked.values() if choice.verification == status]
                act([task for c in due for task in verifier.tasks(c.winner, c.request, graphs)])
        return marked


def _at_any_context(candidates: Candidates, verifier: Verifier, step: int) -> Candidates:
    """Count what an attention backend did at one context against it at all of them.

    The search would otherwise pick it again on every rung of the ladder, with new trials on each.
    A trial of more rows than `step` does not count, since those rows may be why it failed. For
    the same reason, a failure with drafts counts only against requests with drafts.
    """
    ruled_out = {
        (backend, bool(request.draft_rows), graphs): reason
        for (backend, request, graphs), reason in candidates.vetoes.items()
        if isinstance(request, AttentionRequest)
    }
    for job, verdict in verifier.verdicts.items():
        tried = job.request
        if verdict.failure and isinstance(tried, AttentionRequest) and tried.max_rows <= step:
            reason = f"{describe(verdict)} (with max_context={tried.max_context})"
            for graphs in {True, job.captured}:  # A backend that fails eagerly is not captured.
                for drafts in {True, bool(tried.draft_rows)}:
                    ruled_out[job.backend, drafts, graphs] = reason
    return attrs.evolve(candidates, ruled_out=ruled_out)
