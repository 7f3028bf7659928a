"""One blueprint's models at the contexts and steps that the searches try."""

from collections.abc import Callable

import attrs

from core.models.describe import Blueprint
from core.models.layers import Model
from core.planning.arrange import Arranger
from core.planning.demand import Demand, model_demand
from core.selection.context import Found

MakeArranger = Callable[[Model | None, Demand], Arranger]


class Sizes:
    def __init__(self, blueprint: Blueprint, first: Model, make: MakeArranger) -> None:
        """`first` is a model of the blueprint's that has been built already."""
        self.blueprint, self._make = blueprint, make
        self.first = make(first, model_demand(first))
        self._known = {(first.max_context, first.max_step_tokens): self.first}

    def at(self, context: int, step: int, found: Found | None = None) -> Arranger:
        """`found` is the search's result, if the context is automatic."""
        if (context, step) not in self._known:
            model = self.blueprint.model(context, step)
            self._known[context, step] = self._make(model, model_demand(model))
        arranger = self._known[context, step]
        if found is None:
            return arranger
        return attrs.evolve(
            arranger, allowance=found.allowance, why_host_embedding=found.why_host_embedding
        )
