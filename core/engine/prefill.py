"""Piecewise CUDA graphs for steps with prompts, split at every mixer (attention or a recurrence).

A mixer's launches depend on the step's sequences, so it runs eagerly. Everything between two mixers
treats all rows alike, so it is captured for a few row counts, and steps are padded to one.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from core.engine.blocks import Batches, Mixer
from core.engine.capture import Capture, capture_sizes, weak_ref_tensor
from core.engine.network import Network


class _Piece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    """Everything between the previous mixer and this one."""

    mixer: Mixer
    inputs: list[Tensor]


class _PiecewiseGraph(NamedTuple):
    pieces: list[_Piece]
    last: torch.cuda.CUDAGraph
    hidden: Tensor


class EagerPrefill:
    """Runs a step eagerly, padded as the graphs are, since cuBLAS may round by the row count."""

    def __init__(self, network: Network, sizes: Sequence[int]) -> None:
        self._network, self._sizes = network, sizes

    def __call__(self, tokens: Tensor, batches: Batches) -> Tensor:
        """Return the network's result, without the padding rows."""
        rows = len(tokens)
        if not (padding := self._size_for(rows) - rows):
            return self._network(tokens, batches)

        def mix(mixer: Mixer, *inputs: Tensor) -> Tensor:
            return F.pad(mixer.run(batches, *(x[:rows] for x in inputs)), (0, 0, 0, padding))

        return self._network.run(F.pad(tokens, (0, padding)), mix)[:rows]

    def _size_for(self, rows: int) -> int:
        return next((size for size in self._sizes if size >= rows), rows)


class PiecewiseGraphs(EagerPrefill):
    """Replays piecewise graphs, and runs steps beyond the largest captured size eagerly.

    The next replay overwrites the result.
    """

    def __init__(self, network: Network, sizes: Sequence[int], device: torch.device) -> None:
        super().__init__(network, sizes)
        self._tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=device)
        self._mixer_outputs = {
            width: torch.zeros(sizes[-1], width, dtype=network.dtype, device=device)
            for width in network.mixer_widths
        }
        """The static buffers, by width, from which a graph reads the previous mixer's output."""

        self._graphs = capture_sizes(sizes, self._warm_up, self._capture, device)

    def __call__(self, tokens: Tensor, batches: Batches) -> Tensor:
        rows = len(tokens)
        size = self._size_for(rows)
        if (piecewise := self._graphs.get(size)) is None:
            return super().__call__(tokens, batches)
        self._tokens[:rows].copy_(tokens)
        # Padding rows are routed too. Equal ones all go to the same experts.
        if rows < size:
            for buffer in (self._tokens, *self._mixer_outputs.values()):
                buffer[rows:size].zero_()
        outputs = {width: buffer[:rows] for width, buffer in self._mixer_outputs.items()}
        for graph, mixer, inputs in piecewise.pieces:
            graph.replay()
            outputs[mixer.width].copy_(mixer.run(batches, *[x[:rows] for x in inputs]))
        piecewise.last.replay()
        return piecewise.hidden[:rows]

    def _warm_up(self, size: int) -> None:
        self._network.run(
            self._tokens[:size], lambda mixer, *_: self._mixer_outputs[mixer.width][:size]
        )

    def _capture(self, size: int, capture: Capture) -> _PiecewiseGraph:
        pieces: list[_Piece] = []
        graph: torch.cuda.CUDAGraph

        def split(mixer: Mixer, *inputs: Tensor) -> Tensor:
            nonlocal graph
            capturing.close()
            pieces.append(_Piece(graph, mixer, [weak_ref_tensor(x) for x in inputs]))
            graph = capturing.enter_context(capture())
            return self._mixer_outputs[mixer.width][:size]

        with contextlib.ExitStack() as capturing:
            graph = capturing.enter_context(capture())
            hidden = self._network.run(self._tokens[:size], split)
        return _PiecewiseGraph(pieces, graph, weak_ref_tensor(hidden))
