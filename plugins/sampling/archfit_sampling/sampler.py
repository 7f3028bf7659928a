"""The four launches of a call. sample.cu explains them."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_sampling import sizes
from core import Device
from core.cuda import Kernel
from core.cuda.compiler import VALUES, Defines
from core.cuda.sizes import divide_up
from core.ops import SamplingBatch, SamplingRequest

_SOURCE = Path(__file__).with_name("sample.cu")


class RadixSampler:
    def __init__(self, request: SamplingRequest, weights: None, device: Device) -> None:
        self._chunks = divide_up(request.vocabulary, sizes.CHUNK)
        self._summary_words = sizes.summary_words(request)
        defines: Defines = {
            "VALUE": VALUES.get(request.dtype, "float"),
            "VOCABULARY": request.vocabulary,
            "THREADS": sizes.THREADS,
            "CHUNK": sizes.CHUNK,
            "BINS": sizes.BINS,
            "SUMMARY_WORDS": self._summary_words,
        }
        self._score, self._histogram, self._split, self._select = (
            Kernel(_SOURCE, f"sample_{name}", device, defines=defines)
            for name in ("score", "histogram", "split", "select")
        )

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows = len(logits)
        tokens = logits.new_empty(rows, dtype=torch.int64)
        scores = logits.new_empty(logits.shape, dtype=torch.float32)
        candidates = logits.new_empty(logits.shape, dtype=torch.int64)
        summaries = logits.new_empty((rows, self._summary_words), dtype=torch.int64)

        def launch(kernel: Kernel, blocks_per_row: int, *arguments: Tensor | int) -> None:
            grid = (blocks_per_row, rows)
            kernel.launch(grid, sizes.THREADS, batch.packed, summaries, *arguments, dependent=True)

        tables = (batch.masks, batch.biases, batch.histories, batch.histories.stride(0))
        launch(self._score, self._chunks, scores, logits, logits.stride(0), *tables)
        launch(self._histogram, self._chunks, scores)
        launch(self._split, self._chunks, scores, candidates)
        launch(self._select, 1, candidates, tokens)
        return tokens
