"""A built backend as model code calls it: directly, or under torch.compile as one opaque node."""

import itertools
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from core.errors import ArchfitError
from core.ops import Request
from core.selection.selection import Selection

_KEYS = itertools.count()
_OPERATIONS: "WeakValueDictionary[int, Operation]" = WeakValueDictionary()
"""Operations by key. A compiled graph can hold a number, but no Python object."""


class Operation:
    def __init__(
        self, run: Callable[..., Tensor], width: int, request: Request, selection: Selection
    ) -> None:
        """`run` takes the inputs and any state.

        Its result has the first input's shape, except that the last axis is `width`.
        """
        winner = selection.choices[request].winner
        self.backend, self.dtype = winner.name, request.dtype
        self._run, self._width, self._device = run, width, selection.device.torch_device
        # A pool of offloaded experts is allocated by the first call, and must outlive any graph.
        self._is_capturable = winner.backend.capturable and request not in selection.memory.slots
        self._key = next(_KEYS)
        _OPERATIONS[self._key] = self

    def accept(self, x: Tensor) -> Tensor:
        """Refuse activations that the backend cannot take. Under autocast they are cast first."""
        self.require_no_gradient(x)
        if x.dtype != self.dtype and torch.is_autocast_enabled(self._device.type):
            x = x.to(self.dtype)
        if x.dtype != self.dtype or x.device != self._device:
            raise ArchfitError(
                f"{self.backend} was built for {self.dtype} on {self._device}, "
                f"and was given {x.dtype} on {x.device}"
            )
        return x

    def require_no_gradient(self, tensor: Tensor) -> None:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ArchfitError(
                f"{self.backend} computes no gradients; call the model under torch.no_grad()"
            )

    def __call__(self, *inputs: Tensor) -> Tensor:
        # A custom op costs more than a launch, so eager calls bypass it.
        if torch.compiler.is_compiling():
            return _CALLS[self._is_capturable](self._key, self._width, list(inputs))
        return self._launch(*inputs)

    def update(self, state: Tensor, *inputs: Tensor, uploads: bool) -> Tensor:
        """A call that changes `state`. One that `uploads` anything cannot be captured."""
        if torch.compiler.is_compiling():
            node = _UPDATES[self._is_capturable and not uploads]
            return node(self._key, self._width, list(inputs), state)
        if uploads and state.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ArchfitError(f"{self.backend} can be captured only for one token a sequence")
        return self._launch(*inputs, state)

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
    """Reshape to [rows, *row], with a last stride of 1."""
    x = x.reshape(-1, *row)
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def by_rows(run: Callable[..., Tensor], most: int, *tensors: Tensor) -> Tensor:
    """Run in chunks of at most `most` rows: a backend has a limit, and a model's batch has none."""
    if tensors[0].shape[0] <= most:
        return run(*tensors)
    return torch.cat([run(*some) for some in zip(*(t.split(most) for t in tensors), strict=True)])


def _result(width: int, x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _call(key: int, width: int, inputs: list[Tensor]) -> Tensor:
    return _OPERATIONS[key]._launch(*inputs).contiguous()


def _update(key: int, width: int, inputs: list[Tensor], state: Tensor) -> Tensor:
    return _call(key, width, [*inputs, state])


def _nodes(function: Callable[..., Tensor], *changed: str) -> dict[bool, Callable[..., Tensor]]:
    """Register a capturable custom op (True) and an eager one (False).

    Inductor splits its CUDA graphs around the eager one.
    """

    def register(suffix: str, *tags: torch.Tag) -> Callable[..., Tensor]:
        name = f"archfit::{function.__name__.lstrip('_')}{suffix}"
        node = torch.library.custom_op(name, function, mutates_args=changed, tags=tags)
        node.register_fake(lambda key, width, inputs, *state: _result(width, inputs[0]))
        return node

    return {True: register(""), False: register("_eagerly", torch.Tag.cudagraph_unsafe)}


_CALLS, _UPDATES = _nodes(_call), _nodes(_update, "state")
