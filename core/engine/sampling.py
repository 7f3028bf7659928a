"""From logits to the next tokens, on the device."""

import math
import random
from numbers import Real

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError, require_count
from core.selection.footprint import SAMPLING_ROWS


@attrs.frozen(kw_only=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    stop_tokens: frozenset[int] = frozenset()

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ArchfitError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ArchfitError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        require_count("top_k", self.top_k, least=0)

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """A token per row: where the row's draw from [0, 1) falls among its probabilities."""
        groups = zip(logits.split(SAMPLING_ROWS), draws.split(SAMPLING_ROWS), strict=True)
        return torch.cat([self._pick(*group) for group in groups])

    def _pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        tokens = None
        if self.top_k or self.top_p < 1:
            logits, tokens = logits.sort(dim=1, descending=True, stable=True)
            logits = logits[:, : self.top_k or None]
        # In float64: a GPU's running sum has no fixed order, and must not move a seeded token.
        gaps = logits.double() - logits.amax(1, keepdim=True)
        running = (gaps / self.temperature).exp_().cumsum(1)
        mass = running[:, -1:]
        last = running.shape[1] - 1
        if self.top_p < 1:  # the fewest tokens that reach that share
            mass = running.gather(1, torch.searchsorted(running, mass * self.top_p).clamp(max=last))
        place = torch.searchsorted(running, draws[:, None] * mass, right=True).clamp(max=last)
        return (place if tokens is None else tokens.gather(1, place))[:, 0]


def draw(seed: int, position: int) -> float:
    """Depends on nothing else, so batching, chunking and preemption cannot change a sample."""
    return random.Random(f"{seed}:{position}").random()
