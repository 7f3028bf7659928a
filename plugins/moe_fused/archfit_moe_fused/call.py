"""The arguments of one MoE call, which the direct and the grouped path share."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Bank(NamedTuple):
    """One matrix of every expert, in the order of a kernel's first arguments."""

    weights: Tensor
    row_scales: Tensor | None
    row_biases: Tensor | None
    panels: int
    slabs: int


class Call(NamedTuple):
    gate_up: Bank
    down: Bank
    x: Tensor
    ids: Tensor
    shares: Tensor
    waves: Iterable[Tensor]
    intermediate: Tensor
    """The buffer for every route's activations between the two GEMMs."""

    out: Tensor

    @property
    def experts(self) -> int:
        return len(self.down.weights)
