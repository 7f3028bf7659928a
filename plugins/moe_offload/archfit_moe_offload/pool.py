"""The pool, and the layers that are placed in it."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from archfit_moe_offload.banks import Banks, ExpertSpec, HostBanks, Slots, specs_of
from archfit_moe_offload.sizes import WAVES
from archfit_moe_offload.slot_table import SlotTable
from core import ArchfitError, Device
from core.cuda.arguments import home_of
from core.cuda.pinned import idle
from core.ops import Moe, Placement, PlacementRequest, Traffic

WAVE_ROWS = 128
"""The fewest rows that run in waves. With fewer, the overlap does not repay the extra launches."""

RunInWaves = Callable[[Banks, Tensor, Tensor, Tensor, Iterable[Tensor]], Tensor]


def build(request: PlacementRequest, weights: None, device: Device) -> Placement:
    return functools.partial(LruPool, request, device)


class LruPool:
    def __init__(self, request: PlacementRequest, device: Device, slots: int) -> None:
        if not isinstance(slots, int) or slots < request.experts:
            raise ArchfitError(
                f"a pool needs a slot for each of a layer's {request.experts} experts, "
                f"and has {slots!r}"
            )
        self._device, self._experts, self._count = device, request.experts, slots
        self._specs: list[ExpertSpec] = []
        self.where = home_of(device)
        self.side_stream = torch.cuda.Stream(self.where, priority=-1) if device.is_here else None
        self.slot_table = SlotTable(slots, request.experts, device, self.where)

    def place(self, moe: Moe) -> Moe:
        specs = self._check(moe.banks)
        layer = _Layer(self, moe)
        self._specs = specs
        return Moe(banks=(), route=moe.route, run=layer.run)

    def traffic(self) -> Traffic:
        with idle(self.where):
            hits, misses = self.slot_table.hits_and_misses.tolist()
        return Traffic(hits, misses, misses * sum(spec.nbytes for spec in self._specs))

    @functools.cached_property
    def slots(self) -> Slots:
        """The slots, allocated at first use so that loading can use that memory until then."""
        if self._device.is_here and torch.cuda.is_current_stream_capturing():
            raise ArchfitError(
                "a pool's first call allocates its slots, so it cannot be captured in a CUDA "
                "graph: call one of its layers beforehand"
            )
        return Slots(self._specs, self._count, self._experts, self._device, self.where)

    def _check(self, banks: Banks) -> list[ExpertSpec]:
        if not any(bank.numel() for bank in banks):
            raise ArchfitError("this layer has no banks to place; has it been placed already?")
        if any(bank.shape[:1] != (self._experts,) for bank in banks):
            shapes = [list(bank.shape) for bank in banks]
            raise ArchfitError(f"the pool is for banks of {self._experts} experts, not {shapes}")
        specs = specs_of(banks)
        if self._specs and specs != self._specs:
            raise ArchfitError(
                f"the layers of a pool must have like banks, but its experts are {self._specs} "
                f"and this layer's are {specs}"
            )
        return specs


class _Layer:
    """An offloaded layer. It drops the `Moe`, which would keep the device's banks alive."""

    def __init__(self, pool: LruPool, moe: Moe) -> None:
        self._pool, self._run, self._run_in_waves = pool, moe.run, moe.run_in_waves
        self._table = pool.slot_table.new_table()
        self._host = HostBanks(moe.banks, pool.where)

    def run(self, banks: Banks, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        pool = self._pool
        if ids.dtype != torch.int32 or ids.device != pool.where:
            raise ArchfitError(
                f"ids must be torch.int32 on {pool.where}, not {ids.dtype} on {ids.device}"
            )
        slots = pool.slots
        if not ids.numel():
            return self._run(slots.banks, x, ids, shares)
        if self._run_in_waves and pool.side_stream is not None and len(ids) >= WAVE_ROWS:
            return self._overlap(self._run_in_waves, pool.side_stream, x, ids, shares)
        slot_ids = pool.slot_table.look_up(self._table, ids)
        slots.fetch(self._host, pool.slot_table.miss_list)
        return self._run(slots.banks, x, slot_ids, shares)

    def _overlap(
        self, run: RunInWaves, side: torch.cuda.Stream, x: Tensor, ids: Tensor, shares: Tensor
    ) -> Tensor:
        """Run in waves, while a side stream fetches the misses.

        Every fetch is queued before the MoE backend's code runs, so an error there cannot skip one.
        """
        slot_table, slots = self._pool.slot_table, self._pool.slots
        main = torch.cuda.current_stream(self._pool.where)
        slot_ids, (hits, *misses) = slot_table.look_up_in_waves(self._table, ids)
        # Wait for the lookup, and for all that still reads the evicted slots.
        side.wait_stream(main)
        arrivals = []
        with torch.cuda.stream(side):
            for part in range(WAVES - 1):
                slots.fetch(self._host, slot_table.miss_list, part, WAVES - 1)
                arrivals.append(side.record_event())

        def waves() -> Iterator[Tensor]:
            yield hits
            for wave in misses:
                main.wait_event(arrivals.pop(0))
                yield wave

        try:
            return run(slots.banks, x, slot_ids, shares, waves())
        finally:
            if arrivals:
                main.wait_event(arrivals[-1])
