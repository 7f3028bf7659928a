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

_BLOCKS, _THREADS, _UNROLL = 32, 512, 4  # which is 1 MiB of loads in flight
_FEWEST_BLOCKS = 8

_SOURCE = Path(__file__).with_name("fetch.cu")

Banks = tuple[Tensor, ...]


class Form(NamedTuple):
    """One expert's share of a bank."""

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


def forms_of(banks: Banks) -> list[Form]:
    return [Form(bank.dtype, tuple(bank.shape[1:])) for bank in banks]


class HostBanks:
    """A copy of the banks, one after another, each as [experts, host_bytes]."""

    def __init__(self, banks: Banks, where: torch.device) -> None:
        experts, forms = len(banks[0]), forms_of(banks)
        nbytes = experts * sum(form.host_bytes for form in forms)
        self._memory = Pinned(nbytes, where, "a layer's experts")
        addresses, start = [], 0
        for bank, form in zip(banks, forms, strict=True):
            addresses.append(self._memory.address + start)
            end = start + experts * form.host_bytes
            if form.nbytes:
                rows = self._memory.bytes[start:end].view(experts, -1)[:, : form.nbytes]
                _copy_rows(rows, bank.contiguous().view(-1).view(torch.uint8).view(experts, -1))
            start = end
        self.addresses = torch.tensor(addresses, device=where)


def _copy_rows(host: Tensor, bank: Tensor) -> None:
    """Into rows with gaps, torch would go through a second copy of the bank on the host."""
    if host.is_contiguous():
        host.copy_(bank)
        return
    for row, expert in zip(host[:-1], bank[:-1], strict=True):
        row.copy_(expert, non_blocking=True)
    host[-1].copy_(bank[-1])  # which waits for all


class Slots:
    """Banks of `count` experts. They start as zeros, since a kernel may read any of them."""

    def __init__(
        self, forms: list[Form], count: int, experts: int, device: Device, where: torch.device
    ) -> None:
        defines = {"BANKS": len(forms), "EXPERTS": experts, "PIECE_BYTES": PIECE_BYTES}
        defines |= {"THREADS": _THREADS, "UNROLL": _UNROLL}
        self._kernel = Kernel(_SOURCE, "fetch", device, defines=defines)
        # A wave's fetch leaves most SMs to the kernel beside it, which may need them whole.
        self._wave_blocks = min(_BLOCKS, max(_FEWEST_BLOCKS, device.multiprocessors // 4))
        self.banks = tuple(
            torch.empty((count, *f.shape), dtype=f.dtype, device=where) for f in forms
        )
        for bank in self.banks:
            if bank.numel():  # as bytes, since torch cannot fill every dtype
                bank.view(-1).view(torch.uint8).zero_()
        self._addresses = torch.tensor([bank.data_ptr() for bank in self.banks], device=where)
        self._bytes = torch.tensor([form.nbytes for form in forms], device=where)
        self._pieces = sum(form.host_bytes for form in forms) // PIECE_BYTES

    def fetch(self, host: HostBanks, moves: Tensor, part: int = 0, parts: int = 1) -> None:
        """Only a whole fetch comes right behind its lookup, and gains from starting early."""
        self._kernel.launch(
            _BLOCKS if parts == 1 else self._wave_blocks, _THREADS,
            moves, part, parts, host.addresses, self._addresses, self._bytes, self._pieces,
            dependent=parts == 1,
        )  # fmt: skip
