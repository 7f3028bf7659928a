"""What a module becomes once a backend does its work."""

import functools
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import nn

from core.errors import ArchfitError
from core.integrations.transformers.operation import Operation


class _Taken(NamedTuple):
    """A parameter that a backend was built from, or the place where one was."""

    holder: dict[str, nn.Parameter | None]
    name: str
    address: int | None


class Replaced(nn.Module):
    """Mixed into a module's class, so that its hooks, ties and other attributes stay."""

    operation: Operation
    _taken: list[_Taken]

    def require_unchanged(self) -> None:
        """Refuse new parameters, which the backend would not see, and any need for gradients."""
        if torch.compiler.is_compiling():
            return
        for holder, name, address in self._taken:
            parameter = holder.get(name)
            if (None if parameter is None else parameter.data_ptr()) != address:
                refuse(f"take another {name}")
            if parameter is not None:
                self.operation.require_no_gradient(parameter)

    def extra_repr(self) -> str:
        return f"backend={self.operation.backend}"

    def __getstate__(self) -> NoReturn:
        refuse("be copied or pickled")


class Packed(Replaced):
    """A replaced module whose weights exist only in its backend's layout."""

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise _NoWeightError(
                f"the model's code reads the weight of a layer that only {self.operation.backend} "
                "holds; that layer must be stored unquantized"
            )
        return super().__getattr__(name)

    def _save_to_state_dict(self, *_: Any) -> NoReturn:
        raise ArchfitError(
            "this model cannot be saved: its experts or its quantized weights exist only in "
            "their backends' layouts; keep the checkpoint that it came from"
        )


class _NoWeightError(ArchfitError, AttributeError):
    """It is an AttributeError too, so that `hasattr` still works."""


R = TypeVar("R", bound=Replaced)


def become(module: nn.Module, mixin: type[R], operation: Operation, *taken: str) -> R:
    """Mix `mixin` into the module's class. `taken` names the parameters that `operation` uses."""
    vars(module).update(operation=operation, _taken=[_find(module, name) for name in taken])
    bases: tuple[type, ...] = (mixin, type(module))
    module.__class__ = _mixed(bases)
    assert isinstance(module, mixin)
    return module


def refuse(change: str) -> NoReturn:
    raise ArchfitError(
        f"a model on archfit's backends cannot {change}; do that first, and call apply last"
    )


def _find(module: nn.Module, path: str) -> _Taken:
    owner, _, name = path.rpartition(".")
    holder = module.get_submodule(owner)._parameters
    parameter = holder.get(name)
    return _Taken(holder, name, None if parameter is None else parameter.data_ptr())


@functools.cache
def _mixed(bases: tuple[type, ...]) -> type[nn.Module]:
    return type(bases[-1].__name__, bases, {"__module__": __package__})
