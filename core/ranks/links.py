"""Process groups, as the little that ranks do with them."""

import contextlib
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_UNANSWERED = 1  # a tag that nobody sends with


class Link:
    """A group of all the ranks, which all must make in the same order. It sends from the device.

    NCCL's kernels are ordinary launches on the caller's stream: they start once ours have ended,
    and a dependent kernel of ours awaits them as it does any other.
    """

    def __init__(self, backend: str, timeout: timedelta) -> None:
        self._group: Any = dist.new_group(backend=backend, timeout=timeout)
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    def add(self, x: Tensor) -> Tensor:
        """The sum over the ranks, which may take the place of `x`."""
        dist.all_reduce(x := x.contiguous(), group=self._group)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        gathered = x.new_empty((self._size, *x.shape))
        dist.all_gather(list(gathered), x.contiguous(), group=self._group)
        return gathered

    def cut(self) -> None:
        """From any thread: ends what is under way. NCCL returns once its graphs have gone."""
        self._group.abort()

    def close(self) -> None:
        with contextlib.suppress(ValueError, RuntimeError):  # destroyed by the caller, or broken
            dist.destroy_process_group(self._group)
        self._group = None


class HostLink(Link):
    """Over gloo, whose threads may write only to tensors that are not of inference mode."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__("gloo", timeout)

    def add(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False):
            total = super().add(x.to("cpu", torch.float32, copy=True))
        return total.to(x.device, x.dtype)

    def gather(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False):
            gathered = super().gather(x.to("cpu", copy=True).contiguous().view(torch.uint8))
        return gathered.view(x.dtype).to(x.device)

    def swap(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self._size
        with torch.inference_mode(False):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def cut(self) -> None:
        """gloo has no abort, but closes all of a group's connections when a receive times out."""
        nothing = torch.empty(1, device="cpu")
        for peer in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                self._group.recv([nothing], peer, _UNANSWERED).wait(timedelta(milliseconds=1))
