"""A layer's banks on the host, the slots on the device, and the kernel that copies between them."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from archfit_moe_offload.sizes import PIECE_BYTES
from core import Device
from core.cuda import Kernel
from core.cuda.pinned import Pinned
from core.cuda.sizes import round_up

_BLOCKS, _THREADS, _UNROLL = 32, 512, 4  # Together they keep 1 MiB of loads in flight.
_MIN_BLOCKS = 8

_SOURCE = Path(__file__).with_name("fetch.cu")

Banks = tuple[Tensor, ...]


class ExpertSpec(NamedTuple):
    """The dtype and shape of one expert in a bank."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def host_bytes(self) -> int:
        return round_up(self.nbytes, PIECE_BYTES)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def specs_of(banks: Banks) -> list[ExpertSpec]:
    return [ExpertSpec(bank.dtype, tuple(bank.shape[1:])) for bank in banks]


class HostBanks:
    """A copy of the banks, one after another, each as [experts, host_bytes]."""

    def __init__(self, banks: Banks, where: torch.device) -> None:
        experts, specs = len(banks[0]), specs_of(banks)
        nbytes = experts * sum(spec.host_bytes for spec in specs)
        self._memory = Pinned(nbytes, where, "a layer's experts")
        addresses, start = [], 0
        for bank, spec in zip(banks, specs, strict=True):
            addresses.append(self._memory.address + start)
            end = start + experts * spec.host_bytes
            if spec.nbytes:
                rows = self._memory.bytes[start:end].view(experts, -1)[:, : spec.nbytes]
                _copy_rows(rows, bank.contiguous().view(-1).view(torch.uint8).view(experts, -1))
            start = end
        self.addresses = torch.tensor(addresses, device=where)


def _copy_rows(host: Tensor, bank: Tensor) -> None:
    """Copy padded rows one by one, or torch would make a second copy of the bank on the host."""
    if host.is_contiguous():
        host.copy_(bank)
        return
    for row, expert in zip(host[:-1], bank[:-1], strict=True):
        row.copy_(expert, non_blocking=True)
    host[-1].copy_(bank[-1])  # This blocking copy waits for all the others.


class Slots:
    """Banks of `count` experts. They start as zeros, since a kernel may read any of them."""

    def __init__(
        self, specs: list[ExpertSpec], count: int, experts: int, device: Device, where: torch.device
    ) -> None:
        defines = {"BANKS": len(specs), "EXPERTS": experts, "PIECE_BYTES": PIECE_BYTES}
        defines |= {"THREADS": _THREADS, "UNROLL": _UNROLL}
        self._kernel = Kernel(_SOURCE, "fetch", device, defines=defines)
        # A wave's fetch leaves most SMs to the MoE kernel that runs beside it, which may need whole
        # SMs.
        self._wave_blocks = min(_BLOCKS, max(_MIN_BLOCKS, device.multiprocessors // 4))
        self.banks = tuple(
            torch.empty((count, *f.shape), dtype=f.dtype, device=where) for f in specs
        )
        for bank in self.banks:
            if bank.numel():  # Zero it as bytes, since torch cannot fill every dtype.
                bank.view(-1).view(torch.uint8).zero_()
        self._addresses = torch.tensor([bank.data_ptr() for bank in self.banks], device=where)
        self._bytes = torch.tensor([spec.nbytes for spec in specs], device=where)
        self._pieces = sum(spec.host_bytes for spec in specs) // PIECE_BYTES

    def fetch(self, host: HostBanks, miss_list: Tensor, part: int = 0, parts: int = 1) -> None:
        """Copy one part of the missed experts into their slots.

        Only an unsplit fetch directly follows its lookup, so only it gains from a dependent launch.
        """
        self._kernel.launch(
            _BLOCKS if parts == 1 else self._wave_blocks, _THREADS,
            miss_list, part, parts, host.addresses, self._addresses, self._bytes, self._pieces,
            dependent=parts == 1,
        )  # fmt: skip
