"""One blueprint's models at the contexts and steps that the searches try."""

from collections.abc import Callable

import attrs

from core.models.describe import Blueprint
from core.models.layers import Model
from core.planning.demand import Demand, model_demand
from core.planning.experts import Arranger

MakeArranger = Callable[[Model | None, Demand], Arranger]


class Sizes:
    def __init__(self, blueprint: Blueprint, first: Model, make: MakeArranger) -> None:
        """`first` is a model of the blueprint's that has been built already."""
        self.blueprint, self._make = blueprint, make
        self.first = make(first, model_demand(first))
        self._known = {(first.max_context, first.max_step_tokens): self.first}

    def at(self, context: int, step: int, allowance: int | None = None) -> Arranger:
        if (context, step) not in self._known:
            model = self.blueprint.model(context, step)
            self._known[context, step] = self._make(model, model_demand(model))
        return attrs.evolve(self._known[context, step], allowance=allowance)
