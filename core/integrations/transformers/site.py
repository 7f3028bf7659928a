"""A module whose work one of our operations can do."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from core.checkpoint.parameters import Matrix, Parameter
from core.formats import Weight
from core.ops import Request
from core.selection.selection import Selection

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Matrices = Mapping[str, Weight]
"""Weight records, by their field in the operation's weights record."""


class Unsuitable(Exception):
    """The module is of a kind that we replace, but this one must be left. The message says why."""


@attrs.frozen(kw_only=True)
class Place:
    """A module's context, which the module itself does not know."""

    parent: nn.Module
    max_rows: int


@attrs.frozen(kw_only=True)
class Site:
    module: Any
    request: Request
    install: Callable[[Any, Any, Selection, Matrices], None]
    """(module, request, selection, matrices). Without matrices, the module's own are taken."""

    stored: Mapping[str, Matrix] = attrs.field(factory=dict)
    """Matrices that are still in a checkpoint. If there are any, only we can run the module."""

    parts: tuple[str, ...] = ()
    """Children whose work the operation does too."""

    @property
    def parameters(self) -> list[Parameter]:
        return [each for matrix in self.stored.values() for each in matrix.parameters.values()]


def dtype_of(*tensors: Tensor) -> torch.dtype:
    """Return the dtype that the tensors share. Raise Unsuitable if a kernel cannot read them."""
    for tensor in tensors:
        if type(tensor) not in (nn.Parameter, Tensor):
            raise Unsuitable(f"it holds a {type(tensor).__name__}, not a plain tensor")
        if tensor.dtype not in _DTYPES or tensor.dtype != tensors[0].dtype:
            raise Unsuitable(f"it holds a tensor in {tensor.dtype}")
        if not tensor.is_contiguous() or not tensor.numel():
            raise Unsuitable("it holds a tensor that is empty or not contiguous")
    return tensors[0].dtype


def probe(width: int) -> Tensor:
    """Make test rows from tiny to huge, to find out what a module computes."""
    noise = torch.randn(7, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return (noise.float() + 0.5) * torch.logspace(-4, 2, 7, device="cpu")[:, None]


def agree(found: object, expected: Tensor) -> bool:
    return (
        isinstance(found, Tensor)
        and (found.shape, found.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(found, expected, rtol=1e-4, atol=1e-7)
    )
