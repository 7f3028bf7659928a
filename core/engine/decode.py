"""Decode steps as CUDA graphs: for each batch size, one of the model and one of the sampler.

They are apart so that the host can compute a step's masks while the device runs its forward pass.
"""

import bisect
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from core.engine.blocks import Batches
from core.engine.capture import Capture, capture_sizes, weak_ref_tensor
from core.engine.network import Network
from core.ops import PADDING, Batch, Span


@attrs.frozen
class _Graphs:
    tokens: Tensor
    batches: Batches
    forward: torch.cuda.CUDAGraph
    logits: Tensor
    sampling: tuple[torch.cuda.CUDAGraph, Tensor] | None
    """The sampler's graph and its result, unless the sampler cannot be captured."""


class DecodeGraphs:
    """Every result is in a buffer that the next forward pass, at any size, may overwrite."""

    def __init__(
        self,
        network: Network,
        sample: Callable[[Tensor], Tensor] | None,
        sizes: Sequence[int],
        context_pages: int,
        device: torch.device,
    ) -> None:
        self._sizes, self.has_sampler = sizes, sample is not None
        tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=device)
        groups = network.caches.layout.windows
        batches = {
            size: [Batch.pack([PADDING] * size, device, context_pages) for _ in groups]
            for size in sizes
        }

        def decode(size: int) -> Tensor:
            """Run one decode step. Its rows are all padding here, so it writes no state."""
            return network.head(network(tokens[:size], batches[size]))

        def warm_up(size: int) -> None:
            logits = decode(size)
            if sample:
                sample(logits)

        def record(size: int, capture: Capture) -> _Graphs:
            with capture() as forward:
                logits = decode(size)
            sampling = None
            if sample:
                with capture() as graph:
                    sampling = (graph, weak_ref_tensor(sample(logits)))
            return _Graphs(tokens[:size], batches[size], forward, weak_ref_tensor(logits), sampling)

        self._graphs = capture_sizes(sizes, warm_up, record, device)

    def size_for(self, rows: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, rows)]

    def forward(self, tokens: Tensor, group_spans: Sequence[Sequence[Span]]) -> Tensor:
        """Return the logits."""
        rows, size = len(tokens), self.size_for(len(tokens))
        captured = self._graphs[size]
        captured.tokens[:rows].copy_(tokens)
        # Padding rows are routed too. Equal ones all go to the same experts.
        if rows < size:
            captured.tokens[rows:].zero_()
        for batch, spans in zip(captured.batches, group_spans, strict=True):
            batch.refill([*spans, *[PADDING] * (size - rows)])
        captured.forward.replay()
        return captured.logits[:rows]

    def sample(self, rows: int) -> Tensor:
        """Sample from the last forward pass, with the inputs that have been uploaded since."""
        sampling = self._graphs[self.size_for(rows)].sampling
        assert sampling is not None
        graph, tokens = sampling
        graph.replay()
        return tokens[:rows]
