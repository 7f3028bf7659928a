"""What both paths work on."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Bank(NamedTuple):
    """As the first arguments of a kernel."""

    weights: Tensor
    row_scales: Tensor | None
    panels: int
    slabs: int


class Call(NamedTuple):
    gate_up: Bank
    down: Bank
    x: Tensor
    ids: Tensor
    shares: Tensor
    waves: Iterable[Tensor]
    inner: Tensor
    """Room for every route's values between the two products."""

    out: Tensor

    @property
    def experts(self) -> int:
        return len(self.down.weights)
