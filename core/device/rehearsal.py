"""Rehearsal: running another card's plan on the GPU that is here, which is then its stand-in."""

import contextlib
import os
from typing import Any

import attrs
import torch

from core.device.builds import has_tcgen05
from core.device.cap import CONTEXT_BYTES
from core.device.device import Device
from core.errors import ArchfitError
from core.units import format_bytes

_HOPPER = (9, 0)


def rehearsal_of(card: Device, gpu: Device) -> tuple[Device, list[str]]:
    """The described card with `gpu` as its stand-in, and notes about it.

    Its name has both cards, which keeps its verdicts and tactics apart from those of either.
    """
    if problem := _obstacle(card, gpu):
        raise ArchfitError(f"{card} cannot be rehearsed on {gpu}: {problem}")
    notes = ["this is a rehearsal: it shows nothing of that card's speed"]
    free = max(0, card.available_bytes - torch.cuda.memory_allocated(gpu.index))
    if gpu.available_bytes < free:
        notes.append(
            f"the rehearsal plans with the {format_bytes(gpu.available_bytes)} that are free here, "
            f"and the card would have {format_bytes(free)}"
        )
    device = attrs.evolve(
        card,
        name=f"{card.name}, rehearsed on {gpu.name}",
        available_bytes=min(free, gpu.available_bytes),
        index=gpu.index,
        stand_in=gpu,
    )
    return device, notes


def _obstacle(card: Device, gpu: Device) -> str | None:
    if card.capability is None or gpu.capability is None:
        return "both must be GPUs"
    if card.capability != gpu.capability:
        if card.capability == _HOPPER or has_tcgen05(card.capability):
            return "no other architecture has the instructions of its tensor cores"
        # What Blackwell's RTX cards add to Hopper is left to backends that declare it.
        if gpu.capability < min(card.capability, _HOPPER):
            return "it has instructions that this GPU lacks"
    if card.shared_memory > gpu.shared_memory:
        return (
            f"it has {format_bytes(card.shared_memory)} of shared memory for a block, "
            f"and this GPU {format_bytes(gpu.shared_memory)}"
        )
    return None


class _Process:
    """The card that this process runs as. There is one, since Triton keeps what it has compiled."""

    def __init__(self) -> None:
        self._first: Device | None = None

    def run_as(self, device: Device) -> None:
        """Call this before building anything for the device."""
        if device.index is None:
            return
        first = self._first = self._first or device
        if (first.stand_in or device.stand_in) and first.name != device.name:
            raise ArchfitError(
                f"a rehearsal needs a process of its own: this one has run kernels for {first}, "
                f"so it cannot run them for {device}"
            )
        if device.stand_in:
            _limit_memory(device, device.stand_in)
            _limit_triton(device)


run_as = _Process().run_as


def _limit_memory(device: Device, stand_in: Device) -> None:
    """Make torch run out of memory where it would on the card."""
    allowed = max(0, device.total_bytes - device.host_reserve_bytes - CONTEXT_BYTES)
    before = torch.cuda.get_per_process_memory_fraction(device.index)
    fraction = min(before, allowed / stand_in.total_bytes)
    torch.cuda.set_per_process_memory_fraction(fraction, device.index)


def _limit_triton(device: Device) -> None:
    """Give Triton the card's matrix instructions and shared memory. It assembles for this GPU."""
    os.environ["TRITON_OVERRIDE_ARCH"] = device.arch.replace("_", "")
    with contextlib.suppress(ImportError):  # Then no backend that needs it is chosen.
        from triton import OutOfResources, knobs

        def require_fit(*, metadata: dict[str, Any], **_: Any) -> None:
            if metadata["shared"] > device.shared_memory:
                raise OutOfResources(metadata["shared"], device.shared_memory, "shared memory")

        knobs.compilation.listener = require_fit
