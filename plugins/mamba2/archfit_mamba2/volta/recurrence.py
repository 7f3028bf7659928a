"""The launcher for Volta and Turing. It replaces only the prefill's scan."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_mamba2.recurrence import Mamba2, prompts
from core import Device
from core.cuda import Kernel, squares
from core.cuda.sizes import divide_up
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights


class VoltaMamba2(Mamba2):
    def __init__(
        self, request: RecurrenceRequest, weights: RecurrenceWeights, device: Device
    ) -> None:
        super().__init__(request, weights, device)
        # The steps' running sums must start again with each of the scan's chunks.
        self._prefill_tiles = self._prefill_tiles._replace(chunk=squares.SIDE)
        *_, self._skips = self._scalars
        folder, defines = Path(__file__).parent, squares.scan_macros(*self._shape)
        self._correlate = Kernel(folder / "correlate.cu", "correlate", device, defines=defines)
        self._scan_chunks = Kernel(folder / "scan.cu", "scan", device, defines=defines)

    def _scan(
        self, y: Tensor, convolved: Tensor, steps: Tensor, states: Tensor, batch: Batch
    ) -> None:
        (groups, heads, _, width), rows = self._shape, len(convolved)
        sequences = len(batch.spans) - batch.decodes
        products = convolved.new_empty((groups, rows, squares.SIDE), dtype=torch.float32)
        self._correlate.launch(
            (divide_up(batch.longest, squares.SIDE), groups, sequences), squares.THREADS,
            products, convolved, rows, batch.offsets, batch.decodes,
        )  # fmt: skip
        self._scan_chunks.launch(
            (width // squares.SIDE, heads, sequences), squares.THREADS,
            y, convolved, products, steps, rows, states, self._skips, *prompts(batch),
        )  # fmt: skip
