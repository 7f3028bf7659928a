"""A built backend as model code calls it: directly, or under torch.compile as one opaque node."""

import itertools
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from core.errors import ArchfitError
from core.ops import Request
from core.selection.selection import Selection

_KEYS = itertools.count()
_OPERATIONS: "WeakValueDictionary[int, Operation]" = WeakValueDictionary()
"""A graph can hold a number, but no Python object."""


class Operation:
    def __init__(
        self, run: Callable[..., Tensor], width: int, request: Request, selection: Selection
    ) -> None:
        """`run(*inputs, *state)` gives the first input's shape, but `width` on the last axis."""
        winner = selection.choices[request].winner
        self.backend, self.dtype = winner.name, request.dtype
        self._run, self._width, self._device = run, width, selection.device.torch_device
        # A pool of offloaded experts is allocated by the first call, and must outlive any graph.
        self._is_capturable = winner.backend.capturable and request not in selection.memory.slots
        self._key = next(_KEYS)
        _OPERATIONS[self._key] = self

    def accept(self, x: Tensor) -> Tensor:
        """Activations as a kernel can read them."""
        if x.requires_grad and torch.is_grad_enabled():
            raise ArchfitError(
                f"{self.backend} computes no gradients; call the model under torch.no_grad()"
            )
        if x.dtype != self.dtype and torch.is_autocast_enabled(self._device.type):
            x = x.to(self.dtype)
        if x.dtype != self.dtype or x.device != self._device:
            raise ArchfitError(
                f"{self.backend} was built for {self.dtype} on {self._device}, "
                f"and was given {x.dtype} on {x.device}"
            )
        return x

    def __call__(
        self, *inputs: Tensor, state: Sequence[Tensor] = (), capturable: bool = True
    ) -> Tensor:
        """Only `state` is changed. A call that uploads anything is not `capturable`."""
        capturable = capturable and self._is_capturable
        if torch.compiler.is_compiling():  # a custom op costs more than most of our launches
            node = _IN_GRAPHS if capturable else _BETWEEN_GRAPHS
            out: Tensor = node(self._key, self._width, list(inputs), list(state))
            return out
        return self._launch(*inputs, *state)

    def _launch(self, x: Tensor, *others: Tensor) -> Tensor:
        if not x.numel():
            return _result(self._width, x)
        if x.is_cuda and torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self._launch(x, *others)
        if torch.is_autocast_enabled(self._device.type):
            with torch.autocast(self._device.type, enabled=False):
                return self._run(x, *others)
        return self._run(x, *others)


def rows_of(x: Tensor, *row: int) -> Tensor:
    """[rows, *row], with a last stride of 1."""
    x = x.reshape(-1, *row)
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def by_rows(run: Callable[..., Tensor], most: int, *tensors: Tensor) -> Tensor:
    """A backend was chosen for a number of rows, and a model's batch has no limit."""
    if tensors[0].shape[0] <= most:
        return run(*tensors)
    return torch.cat([run(*some) for some in zip(*(t.split(most) for t in tensors), strict=True)])


def _result(width: int, x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _call(key: int, width: int, inputs: list[Tensor], state: list[Tensor]) -> Tensor:
    return _OPERATIONS[key]._launch(*inputs, *state).contiguous()


def _register(name: str, *tags: torch.Tag) -> Callable[..., Tensor]:
    node = torch.library.custom_op(f"archfit::{name}", _call, mutates_args=["state"], tags=tags)
    node.register_fake(lambda key, width, inputs, state: _result(width, inputs[0]))
    return node


_IN_GRAPHS = _register("call")
_BETWEEN_GRAPHS = _register("call_eagerly", torch.Tag.cudagraph_unsafe)
