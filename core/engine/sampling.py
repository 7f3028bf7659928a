"""From logits to the next tokens, on the device."""

import math
import random
from numbers import Real

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError, require_count
from core.planning.footprint import SAMPLING_ROWS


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

    def sample(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """Sample a token per row by inverse CDF, from the row's uniform number in [0, 1)."""
        groups = zip(logits.split(SAMPLING_ROWS), uniforms.split(SAMPLING_ROWS), strict=True)
        return torch.cat([self._sample(*group) for group in groups])

    def _sample(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        tokens = None
        if self.top_k or self.top_p < 1:
            logits, tokens = logits.sort(dim=1, descending=True, stable=True)
            logits = logits[:, : self.top_k or None]
        # A GPU's cumsum has no fixed order. In float64 its rounding does not move a seeded token.
        shifted = logits.double() - logits.amax(1, keepdim=True)
        cumulative = (shifted / self.temperature).exp_().cumsum(1)
        mass = cumulative[:, -1:]
        last = cumulative.shape[1] - 1
        if self.top_p < 1:  # Keep the fewest tokens whose probabilities add up to top_p.
            mass = cumulative.gather(
                1, torch.searchsorted(cumulative, mass * self.top_p).clamp(max=last)
            )
        place = torch.searchsorted(cumulative, uniforms[:, None] * mass, right=True).clamp(max=last)
        return (place if tokens is None else tokens.gather(1, place))[:, 0]


def seeded_uniform(seed: int, position: int) -> float:
    """Return a number in [0, 1) that depends only on the seed and the position.

    So batching, chunking and preemption cannot change a sample.
    """
    return random.Random(f"{seed}:{position}").random()
