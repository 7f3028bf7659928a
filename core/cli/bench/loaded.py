"""An engine that is fit to be timed."""

from typing import Self

import attrs

from core.checkpoint.random import random_weights
from core.cli.bench.synthetic import SyntheticAcceptance
from core.engine.engine import Engine
from core.engine.loading import load_engine
from core.errors import ArchfitError
from core.models.layers import Model
from core.selection.selection import Selection

_CHECKED_LENGTHS = (1, 32)  # for the kernels of a decode, and those of a prefill


@attrs.frozen
class Loaded:
    selection: Selection
    model: Model
    engine: Engine

    @classmethod
    def start(
        cls,
        selection: Selection,
        model: Model,
        real_weights: bool = False,
        acceptance: SyntheticAcceptance | None = None,
    ) -> Self:
        if real_weights:
            assert acceptance is None
            return cls(selection, model, load_engine(selection, model))
        weights = random_weights(selection.device.torch_device)
        return cls(selection, model, Engine(selection, model, weights, acceptance))

    @property
    def plain_model(self) -> Model:
        """The model without its draft head. Rooflines are those of plain decoding."""
        return attrs.evolve(self.model, draft_head=None)

    def require_finite_logits(self, tokens: list[int]) -> None:
        """Check the logits of a prompt's start.

        NaNs all go to the same experts, which is faster.
        """
        if not all(self.engine.logits(tokens[:n]).isfinite().all() for n in _CHECKED_LENGTHS):
            raise ArchfitError("the model's logits are not finite, so its speed would mean nothing")
