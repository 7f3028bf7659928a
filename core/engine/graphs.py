"""Decode steps as CUDA graphs, one per batch size."""

import bisect
import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from core.cuda import CAPTURE_LOCK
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
        self._graphs: dict[int, _Graph] = {}
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)
        with CAPTURE_LOCK, torch.cuda.stream(stream):
            torch.cuda.synchronize(device)
            for size in reversed(sizes):  # the smaller ones fit into the largest one's memory
                tokens = torch.zeros(size, dtype=torch.int64, device=device)
                batch = Batch.pack([PADDING] * size, device, context_pages)
                network.head(network(tokens, batch))  # compiles and tunes; padding writes no state
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    logits = network.head(network(tokens, batch))
                self._graphs[size] = _Graph(graph, tokens, batch, logits)
            torch.cuda.synchronize(device)

    def __call__(self, tokens: Tensor, spans: Sequence[Span]) -> Tensor:
        """The logits, which the next replay overwrites."""
        rows = len(spans)
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        captured = self._graphs[size]
        captured.tokens[:rows].copy_(tokens)
        if rows < size:  # padded rows are routed too, and equal ones all go to the same experts
            captured.tokens[rows:].zero_()
        captured.batch.refill([*spans, *[PADDING] * (size - rows)])
        captured.graph.replay()
        return captured.logits[:rows]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one: torch keeps a cuBLAS workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
