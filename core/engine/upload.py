"""Copies to the device that do not wait for it."""

import torch
from torch import Tensor


def upload(
    values: list[int] | list[float], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    host = torch.tensor(values, dtype=dtype, device="cpu")
    return _pinned_for(device, host).to(device, non_blocking=True)


def upload_into(target: Tensor, host: Tensor) -> None:
    target.copy_(_pinned_for(target.device, host), non_blocking=True)


def _pinned_for(device: torch.device, host: Tensor) -> Tensor:
    return host.pin_memory() if device.type == "cuda" else host
