"""Copies to and from the device that do not wait for it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Download(NamedTuple):
    """A matrix of integers on its way to the host."""

    on_host: Tensor
    arrived: torch.cuda.Event | None

    @classmethod
    def start(cls, tensor: Tensor) -> Self:
        on_host = tensor.to("cpu", non_blocking=True)
        return cls(on_host, torch.cuda.current_stream().record_event() if tensor.is_cuda else None)

    def read(self) -> list[list[int]]:
        """Wait for it, and so for all that was launched before it."""
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.on_host.tolist()


def upload(
    values: list[int] | list[float], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return _pinned_for(device, host).to(device, non_blocking=True)


def upload_into(target: Tensor, host: Tensor) -> None:
    target.copy_(_pinned_for(target.device, host), non_blocking=True)


def _pinned_for(device: torch.device, host: Tensor) -> Tensor:
    return host.pin_memory() if device.type == "cuda" else host
