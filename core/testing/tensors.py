"""Generating, widening and comparing the tensors of a call."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from core.formats import Weight
from core.isolation import Finding
from core.ops import Batch, MoeRequest, MoeWeights
from core.ops.matrix import MatrixRequest

_ROW_SLACK, _VALUE_SLACK = 4, 16
"""A single row, and a single value, may be off by this many times the tolerance of the whole."""


class Rng:
    """A seeded source of random tensors, which leaves torch's global generator alone."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._generator = torch.Generator(where).manual_seed(0)
        self._on_host = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.where)
        return tensor.normal_(std=scale, generator=self._generator)

    def weight(self, request: MatrixRequest, *shape: int) -> Weight:
        fields = request.fields(*shape).items()
        return request.record(
            **{name: field.random(self.where, self._generator) for name, field in fields}
        )

    def experts(self, request: MoeRequest) -> MoeWeights[Any]:
        shapes, count = request.bank_shapes.items(), request.experts
        found: dict[str, Any] = {name: self.weight(request, *shape) for name, shape in shapes}
        if request.biases:
            for name, shape in shapes:
                found[f"{name}_bias"] = self.normal(*shape[:2], dtype=request.dtype, scale=0.5)
        if request.sigmoid_routing:
            found["selection_bias"] = self.normal(count, dtype=torch.float32, scale=0.1)
        if request.expert_scales:
            found["expert_scales"] = self.normal(count, dtype=torch.float32, scale=0.3).exp()
        return MoeWeights(**found)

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


def as_bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes, in the shape [first axis, the rest]."""
    return tensor.view(-1).view(torch.uint8).view(len(tensor), -1)


def poison(tensor: Tensor) -> Tensor:
    """Fill a contiguous tensor with bits that are NaN in every float type, and return it."""
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


def bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers of its own width."""
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.element_size()])


def same_bits(left: Any, right: Any) -> bool:
    """Compare tensors, or tuples or records of them, bit for bit. Identical NaNs are equal."""
    pairs = zip(leaves(left), leaves(right), strict=True)
    return all(torch.equal(bits(ours), bits(theirs)) for ours, theirs in pairs)


def distances(found: Tensor, expected: Tensor) -> list[float]:
    """Four relative errors: of the whole, of its scale, of the worst row and of the worst value.

    The last two are divided by their slack, so that one tolerance serves all four.
    """
    expected = expected.flatten(1)
    error = found.flatten(1).float() - expected
    errors, sizes = error.norm(dim=1), expected.norm(dim=1)
    whole = sizes.norm().clamp(min=1e-15)
    scale = torch.dot(error.flatten(), expected.flatten()).abs() / whole**2
    sizes = sizes.maximum(whole / len(sizes) ** 0.5)  # a row may be small by chance
    values = error.abs_().div_(expected.abs().maximum(sizes[:, None] / error.shape[1] ** 0.5))
    worst = [(errors / sizes).max() / _ROW_SLACK, values.max() / _VALUE_SLACK]
    return torch.stack([errors.norm() / whole, scale, *worst]).tolist()


def require_close(
    what: str,
    found: Tensor,
    expected: Tensor,
    tolerance: float,
    allowances: Iterable[list[float]] = (),
) -> None:
    """Raise a Finding unless all four `distances` are within the tolerance.

    Each of `allowances` may raise their limits. They are consumed only while a limit is exceeded.
    """
    errors = distances(found, expected)
    if not all(map(math.isfinite, errors)):
        raise Finding(f"{what} is not finite")
    limits, further = [tolerance] * len(errors), iter(allowances)
    while excess := [pair for pair in zip(errors, limits, strict=True) if pair[0] > pair[1]]:
        if not found.any():
            raise Finding(f"{what} is all zeros")
        if (allowance := next(further, None)) is None:
            raise Finding("{} is off by {:.2g}, where {:.2g} is allowed".format(what, *excess[0]))
        limits = list(map(max, limits, allowance))
