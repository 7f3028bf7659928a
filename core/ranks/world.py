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

PATIENCE = timedelta(minutes=10)
"""For a rank to arrive, and for one that is alive to finish its share of a step."""

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Seat(NamedTuple):
    """Where a rank runs."""

    host: str
    card: str | None

    @classmethod
    def on(cls, device: Device) -> Self:
        where = device.torch_device
        card = str(torch.cuda.get_device_properties(where).uuid) if device.is_gpu else None
        return cls(socket.gethostname(), card)


def is_wanted(tensor_parallel: int) -> bool:
    """A lone rank joins only a group that its caller has made for it alone."""
    if tensor_parallel > 1:
        return True
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() == 1


def enter(size: int) -> None:
    """The caller's group, or else one from torchrun's variables.

    That one lasts as long as the process: a second would find the first one's keys in the store.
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
    dist.init_process_group("gloo", timeout=PATIENCE)
    atexit.register(_leave)


def own_device(wanted: DeviceLike) -> DeviceLike:
    """Unless it was named, the machine's GPUs are dealt out to its ranks in turn."""
    local_rank = os.environ.get("LOCAL_RANK", "")
    if (wanted is None or str(wanted) == "cuda") and local_rank and torch.cuda.is_available():
        return f"cuda:{int(local_rank) % torch.cuda.device_count()}"
    return wanted


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
