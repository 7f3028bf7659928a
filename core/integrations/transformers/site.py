"""A module whose work one of our operations can do, and what it becomes when one does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from core.checkpoint.parameters import Matrix, Parameter
from core.errors import ArchfitError
from core.integrations.transformers.operation import Operation
from core.ops import Request
from core.ops.weights import Weight
from core.selection.selection import Selection

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Matrices = Mapping[str, Weight]
"""By their field in the operation's weights record."""


class Unsuitable(Exception):
    """The module is of a kind that we replace, but this one must be left. The message says why."""


@attrs.frozen(kw_only=True)
class Place:
    """What a module does not know about itself."""

    parent: nn.Module
    max_rows: int


@attrs.frozen(kw_only=True)
class Site:
    module: Any
    request: Request
    install: Callable[[Any, Any, Selection, Matrices], None]
    """(module, request, selection, matrices). Without matrices, the module's own are taken."""

    stored: Mapping[str, Matrix] = attrs.field(factory=dict)
    """Matrices that are still in a checkpoint. The module cannot run without us then."""

    parts: tuple[str, ...] = ()
    """Children whose work the operation does too."""

    @property
    def parameters(self) -> list[Parameter]:
        return [each for matrix in self.stored.values() for each in matrix.parameters.values()]


class Replaced(nn.Module):
    """Mixed into a module's class, so that its hooks, ties and other attributes stay."""

    operation: Operation
    _address: int | None

    def extra_repr(self) -> str:
        return f"backend={self.operation.backend}"

    def require_same_weight(self) -> None:
        """The backend would go on reading the old one."""
        if self._address is None or torch.compiler.is_compiling():
            return
        if self._parameters["weight"].data_ptr() != self._address:  # type: ignore[union-attr]
            raise ArchfitError(
                f"the weight of {self} was replaced after archfit took it; "
                "change the model first, and call apply last"
            )


R = TypeVar("R", bound=Replaced)


def become(module: nn.Module, mixin: type[R], operation: Operation) -> R:
    weight = module._parameters.get("weight")
    vars(module).update(operation=operation, _address=None if weight is None else weight.data_ptr())
    bases: tuple[type, ...] = (mixin, type(module))
    module.__class__ = _mixed(bases)
    assert isinstance(module, mixin)
    return module


@functools.cache
def _mixed(bases: tuple[type, ...]) -> type[nn.Module]:
    return type(bases[-1].__name__, bases, {"__module__": __package__})


def dtype_of(*tensors: Tensor) -> torch.dtype:
    """The one that they share, if a kernel can read them as they are."""
    for tensor in tensors:
        if type(tensor) not in (nn.Parameter, Tensor):
            raise Unsuitable(f"it holds a {type(tensor).__name__}, not a plain tensor")
        if tensor.dtype not in _DTYPES or tensor.dtype != tensors[0].dtype:
            raise Unsuitable(f"it holds a tensor in {tensor.dtype}")
        if not tensor.is_contiguous() or not tensor.numel():
            raise Unsuitable("it holds a tensor that is empty or not contiguous")
    return tensors[0].dtype


def probe(width: int) -> Tensor:
    """Rows from tiny to huge, to see what a module computes: its name does not tell."""
    draws = torch.randn(7, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return (draws.float() + 0.5) * torch.logspace(-4, 2, 7, device="cpu")[:, None]


def agree(found: object, expected: Tensor) -> bool:
    return (
        isinstance(found, Tensor)
        and (found.shape, found.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(found, expected, rtol=1e-4, atol=1e-7)
    )
