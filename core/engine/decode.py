"""Decode steps as CUDA graphs, one per batch size."""

import bisect
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from core.engine.capture import Capture, capture_sizes
from core.engine.network import Network
from core.ops import PADDING, Batch, Span


@attrs.frozen
class _Graph:
    graph: torch.cuda.CUDAGraph
    tokens: Tensor
    batch: Batch
    logits: Tensor


class DecodeGraphs:
    def __init__(
        self, network: Network, sizes: Sequence[int], context_pages: int, device: torch.device
    ) -> None:
        self._sizes = sizes
        tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=device)
        batches = {size: Batch.pack([PADDING] * size, device, context_pages) for size in sizes}

        def decode(size: int) -> Tensor:
            """Run one decode step. Its rows are all padding here, so it writes no state."""
            return network.head(network(tokens[:size], batches[size]))

        def record(size: int, capture: Capture) -> _Graph:
            with capture() as graph:
                return _Graph(graph, tokens[:size], batches[size], decode(size))

        self._graphs = capture_sizes(sizes, decode, record, device)

    def __call__(self, tokens: Tensor, spans: Sequence[Span]) -> Tensor:
        """Return the logits, in a buffer that the next replay overwrites."""
        rows = len(spans)
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        captured = self._graphs[size]
        captured.tokens[:rows].copy_(tokens)
        # Padding rows are routed too. Equal ones all go to the same experts.
        if rows < size:
            captured.tokens[rows:].zero_()
        captured.batch.refill([*spans, *[PADDING] * (size - rows)])
        captured.graph.replay()
        return captured.logits[:rows]
