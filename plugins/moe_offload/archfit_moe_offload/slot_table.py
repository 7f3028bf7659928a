"""Which expert is in which slot, and the order of their use. lookup.cu has the layouts."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_moe_offload.sizes import WAVES
from core import Device
from core.cuda import Kernel
from core.cuda.sizes import round_up

THREADS = 256
"""The threads of a lookup. More would suit a prefill, but slow a decode step down."""

_SOURCE = Path(__file__).with_name("lookup.cu")
_ENTRIES_PER_SLOT = 4
_LOCATION_BYTES = 8


class SlotTable:
    def __init__(self, slots: int, experts: int, device: Device, where: torch.device) -> None:
        defines = {"EXPERTS": experts, "WAVES": WAVES, "THREADS": THREADS}
        self._kernel = Kernel(_SOURCE, "look_up", device, defines=defines)
        self._threads, self._experts, self._where = THREADS, experts, where
        self.miss_list = torch.zeros((1 + experts, 2), dtype=torch.int32, device=where)
        """The last lookup's misses, laid out as in misses.cuh."""

        # At first the slots belong, in order, to a layer that is never called.
        order = torch.arange(slots, device=where)
        vacant = torch.stack([order, order], dim=1).int()
        self._tables = [vacant]  # Tables are never freed, since the log points into them.
        self._log = order.new_zeros(_ENTRIES_PER_SLOT * slots)
        self._log[:slots] = vacant.data_ptr() + _LOCATION_BYTES * order
        self._in_use = torch.tensor([0, slots], dtype=torch.int32, device=where)
        self.hits_and_misses = order.new_zeros(2)

    def new_table(self) -> Tensor:
        """Make the table of one more layer, in which no expert has a slot yet."""
        table = torch.full((self._experts, 2), -1, dtype=torch.int32, device=self._where)
        self._tables.append(table)
        return table

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        """Return the slot ids, which are valid once `miss_list` have been fetched."""
        return self._launch(table, ids, None, 0)

    def look_up_in_waves(self, table: Tensor, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the slot ids, and those of each wave: the hits, then each part of the misses."""
        stride = round_up(ids.numel(), 4)  # This keeps each wave as aligned as kernels may expect.
        waves = ids.new_empty((WAVES, stride))
        slot_ids = self._launch(table, ids, waves, stride)
        return slot_ids, [wave[: ids.numel()].view(ids.shape) for wave in waves]

    def _launch(self, table: Tensor, ids: Tensor, waves: Tensor | None, stride: int) -> Tensor:
        slot_ids = ids.new_empty(ids.shape)
        self._kernel.launch(
            1, self._threads,
            slot_ids, waves, stride, ids.contiguous(), ids.numel(), table,
            self._log, len(self._log), self._in_use, self.miss_list, self.hits_and_misses,
            dependent=True,
        )  # fmt: skip
        return slot_ids
