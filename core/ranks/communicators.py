"""Thin wrappers around process groups, with the few collectives that ranks use."""

import contextlib
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_UNUSED_TAG = 1  # a tag that nobody sends with


class Communicator:
    """A process group of all the ranks, on device tensors. All must create them in one order.

    NCCL's kernels are ordinary launches on the caller's stream: they start once ours have ended,
    and a dependent kernel of ours awaits them as it does any other.
    """

    def __init__(self, backend: str, timeout: timedelta) -> None:
        self._group: Any = dist.new_group(backend=backend, timeout=timeout)
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum over the ranks. It may overwrite `x`."""
        dist.all_reduce(x := x.contiguous(), group=self._group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, as [ranks, *x.shape]."""
        gathered = x.new_empty((self._size, *x.shape))
        dist.all_gather(list(gathered), x.contiguous(), group=self._group)
        return gathered

    def abort(self) -> None:
        """Abort running collectives, from any thread.

        NCCL returns only once its graphs are freed.
        """
        self._group.abort()

    def close(self) -> None:
        # It may be broken, or already destroyed.
        with contextlib.suppress(ValueError, RuntimeError):
            dist.destroy_process_group(self._group)
        self._group = None


class HostCommunicator(Communicator):
    """A group that goes through the host. gloo's threads cannot write to inference tensors."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__("gloo", timeout)

    def all_reduce(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False):
            total = super().all_reduce(x.to("cpu", torch.float32, copy=True))
        return total.to(x.device, x.dtype)

    def all_gather(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False):
            gathered = super().all_gather(x.to("cpu", copy=True).contiguous().view(torch.uint8))
        return gathered.view(x.dtype).to(x.device)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value."""
        values = [value] * self._size
        with torch.inference_mode(False):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def abort(self) -> None:
        """gloo has no abort, but closes all of a group's connections when a receive times out."""
        nothing = torch.empty(1, device="cpu")
        for peer in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
