"""An engine that is fit to be timed."""

from typing import Self

import attrs

from core.checkpoint.random import random_weights
from core.engine.engine import Engine
from core.engine.loading import load_engine
from core.errors import ArchfitError
from core.model.layers import Model
from core.selection.selection import Selection

_CHECKED_TOKENS = 32


@attrs.frozen
class Loaded:
    selection: Selection
    model: Model
    engine: Engine

    @classmethod
    def start(cls, selection: Selection, model: Model, real_weights: bool = False) -> Self:
        if real_weights:
            return cls(selection, model, load_engine(selection, model))
        weights = random_weights(selection.device.torch_device)
        return cls(selection, model, Engine(selection, model, weights))

    def require_finite_logits(self, tokens: list[int]) -> None:
        """After the last few of `tokens`. NaNs would go to the same experts, and so be faster."""
        if not self.engine.logits(tokens[-_CHECKED_TOKENS:]).isfinite().all():
            raise ArchfitError("the model's logits are not finite, so its speed would mean nothing")
