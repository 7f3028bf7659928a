"""torch.distributed's default group, which ours are made from, and this process's place in it."""

import atexit
import os
import socket
from datetime import timedelta
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from core.device import Device, DeviceLike
from core.errors import ArchfitError

TIMEOUT = timedelta(minutes=10)
"""How long to wait for a rank to start, or for a live one to finish its share of a step."""

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Location(NamedTuple):
    """Where a rank runs."""

    host: str
    card: str | None

    @classmethod
    def on(cls, device: Device) -> Self:
        where = device.torch_device
        card = str(torch.cuda.get_device_properties(where).uuid) if device.is_gpu else None
        return cls(socket.gethostname(), card)


def needs_process_group(tensor_parallel: int) -> bool:
    """Whether to join a group. A single rank does so only if its caller made a group of one."""
    if tensor_parallel > 1:
        return True
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() == 1


def initialize(size: int) -> None:
    """Use the caller's default group, or else create one from torchrun's variables.

    A group created here lasts as long as the process, since a second one would find the first one's
    keys in the store.
    """
    if not dist.is_available():
        raise ArchfitError("tensor_parallel needs torch.distributed, which this torch lacks")
    if dist.is_initialized():
        return
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise ArchfitError(
            f"tensor_parallel={size} takes a process for each rank: start them with `torchrun "
            f"--nproc-per-node {size}`, or initialize torch.distributed first "
            f"({missing[0]} is not set)"
        )
    dist.init_process_group("gloo", timeout=TIMEOUT)
    atexit.register(_leave)


def own_device(wanted: DeviceLike) -> DeviceLike:
    """Return this rank's device. Unless one is named, GPUs go to the local ranks round-robin."""
    local_rank = os.environ.get("LOCAL_RANK", "")
    if (wanted is None or str(wanted) == "cuda") and local_rank and torch.cuda.is_available():
        return f"cuda:{int(local_rank) % torch.cuda.device_count()}"
    return wanted


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
