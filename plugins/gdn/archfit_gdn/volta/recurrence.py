"""The launcher for Volta and Turing. It replaces only the prefill's delta rule."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_gdn.prefill_kernels import steps_kernel
from archfit_gdn.recurrence import GatedDeltaNet, Gates, prompts
from core import Device
from core.cuda import Kernel, squares
from core.cuda.sizes import divide_up
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights

_STEP_HEADS = 16
"""Heads per program that writes steps."""


class VoltaDeltaNet(GatedDeltaNet):
    def __init__(
        self, request: RecurrenceRequest, weights: RecurrenceWeights, device: Device
    ) -> None:
        super().__init__(request, weights, device)
        folder, defines = Path(__file__).parent, squares.scan_macros(*self._shape)
        self._solve = Kernel(folder / "solve.cu", "solve", device, defines=defines)
        self._scan = Kernel(folder / "scan.cu", "scan", device, defines=defines)

    def _delta_rule(
        self, out: Tensor, convolved: Tensor, gates: Gates, memory: Tensor, batch: Batch
    ) -> None:
        (key_heads, heads, _, value_dim), rows = self._shape, len(convolved)
        chunks, sequences = divide_up(batch.longest, squares.SIDE), len(batch.slots) - batch.decodes
        steps = convolved.new_empty((heads, rows, 2), dtype=torch.float32)
        steps_kernel[chunks, divide_up(heads, _STEP_HEADS), sequences](
            steps, rows, *gates, *self._decay, batch.offsets, batch.decodes,
            heads, squares.SIDE, _STEP_HEADS,
        )  # fmt: skip
        matrices = convolved.new_empty((heads, rows, 2, squares.SIDE))
        self._solve.launch(
            (chunks, key_heads, sequences), squares.THREADS,
            matrices, convolved, steps, rows, batch.offsets, batch.decodes,
        )  # fmt: skip
        self._scan.launch(
            (value_dim // squares.SIDE, heads, sequences), squares.THREADS,
            out, convolved, matrices, steps, rows, memory, *prompts(batch),
        )  # fmt: skip
