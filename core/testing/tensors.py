"""Drawing, widening and comparing the tensors of a call."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from core.isolation import Finding
from core.ops import Batch
from core.ops.matrix import RECORDS, MatrixRequest
from core.ops.weights import Weight

_ROW_SLACK = 4
"""How much further than the whole a single row may be off."""


class Draw:
    """Seeded randomness that leaves torch's own alone."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._generator = torch.Generator(where).manual_seed(0)
        self._on_host = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.where)
        return tensor.normal_(std=scale, generator=self._generator)

    def strided(self, rows: int, width: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        """With gaps between the rows, as a view of a wider projection has."""
        return self.normal(rows, width + 16, dtype=dtype, scale=scale)[:, :width]

    def weight(self, request: MatrixRequest, *shape: int) -> Weight:
        fields = request.fields(*shape).items()
        return RECORDS[request.format](
            **{name: field.random(self.where, self._generator) for name, field in fields}
        )

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._on_host, device="cpu").tolist()

    def below(self, bound: int) -> int:
        return int(torch.randint(bound, (), generator=self._on_host, device="cpu"))


def leaves(value: Any) -> Iterator[Tensor]:
    """Every tensor in nested tuples and records."""
    if isinstance(value, Tensor):
        yield value
    elif attrs.has(type(value)):
        yield from leaves(attrs.astuple(value, recurse=False))
    elif isinstance(value, tuple):
        for item in value:
            yield from leaves(item)


def widen(value: Any) -> Any:
    """A float32 copy of a tensor, a request, or a tuple or record of them."""
    if isinstance(value, Tensor):
        return value.to(torch.float32, copy=True) if value.is_floating_point() else value
    if isinstance(value, torch.dtype):
        return torch.float32
    if isinstance(value, tuple):
        return tuple(map(widen, value))
    if attrs.has(type(value)) and not isinstance(value, Batch):
        fields = attrs.asdict(value, recurse=False)
        return attrs.evolve(value, **{name: widen(field) for name, field in fields.items()})
    return value


def same_bits(left: Any, right: Any) -> bool:
    """Of tensors, or tuples or records of them. Unlike torch.equal, true of equal NaNs."""

    def bits(tensor: Tensor) -> Tensor:
        kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.view(kinds[tensor.element_size()])

    pairs = zip(leaves(left), leaves(right), strict=True)
    return all(torch.equal(bits(ours), bits(theirs)) for ours, theirs in pairs)


def distance(found: Tensor, expected: Tensor) -> float:
    """The relative L2 error, or a share of the worst row's if that is more."""
    found, expected = found.flatten(1), expected.flatten(1)
    errors, sizes = (found.float() - expected).norm(dim=1), expected.norm(dim=1)
    typical = sizes.square().mean().sqrt().clamp(min=1e-30)
    whole, worst = errors.square().mean().sqrt() / typical, (errors / sizes.maximum(typical)).max()
    return float(torch.maximum(whole, worst / _ROW_SLACK))


def require_close(what: str, found: Tensor, expected: Tensor, allowances: Iterable[float]) -> None:
    """Within any of the allowances, which are only worked out as far as needed."""
    error, most = distance(found, expected), 0.0
    if not math.isfinite(error):
        raise Finding(f"{what} is not finite")
    for allowance in allowances:
        if error <= (most := max(most, allowance)):
            return
        if not found.any():
            raise Finding(f"{what} is all zeros")
    raise Finding(f"{what} is off by {error:.2g}, where {most:.2g} is allowed")
