"""Steps with prompts, as CUDA graphs that are cut at every mixer.

A mixer's launches follow the step's sequences, so it stays eager. All between two mixers treats
rows alike, and can be captured for a few row counts that steps are padded up to.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from core.engine.network import Mixer, Network
from core.engine.recording import Capture, record_sizes
from core.ops import Batch


class _Cut(NamedTuple):
    graph: torch.cuda.CUDAGraph
    """All that leads up to the mixer."""

    mixer: Mixer
    inputs: list[Tensor]


class _Recording(NamedTuple):
    cuts: list[_Cut]
    last: torch.cuda.CUDAGraph
    hidden: Tensor


class EagerPrefill:
    """It pads as the graphs do, since a library's product may round by the number of rows."""

    def __init__(self, network: Network, sizes: Sequence[int]) -> None:
        self._network, self._sizes = network, sizes

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The residual stream of the step's own rows."""
        rows = len(tokens)
        if not (padding := self._size_for(rows) - rows):
            return self._network(tokens, batch)

        def mix(mixer: Mixer, *inputs: Tensor) -> Tensor:
            return F.pad(mixer.run(batch, *(x[:rows] for x in inputs)), (0, 0, 0, padding))

        return self._network.run(F.pad(tokens, (0, padding)), mix)[:rows]

    def _size_for(self, rows: int) -> int:
        return next((size for size in self._sizes if size >= rows), rows)


class PrefillGraphs(EagerPrefill):
    """The next replay overwrites a result. Steps beyond the largest size run eagerly."""

    def __init__(self, network: Network, sizes: Sequence[int], device: torch.device) -> None:
        super().__init__(network, sizes)
        self._tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=device)
        self._mixed = {
            width: torch.zeros(sizes[-1], width, dtype=network.dtype, device=device)
            for width in network.mixer_widths
        }
        """Where graphs find a mixer's result."""

        self._recordings = record_sizes(sizes, self._rehearse, self._record, device)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        rows = len(tokens)
        size = self._size_for(rows)
        if (recording := self._recordings.get(size)) is None:
            return super().__call__(tokens, batch)
        self._tokens[:rows].copy_(tokens)
        if rows < size:  # padded rows are routed too, and equal ones all go to the same experts
            for buffer in (self._tokens, *self._mixed.values()):
                buffer[rows:size].zero_()
        mixed = {width: buffer[:rows] for width, buffer in self._mixed.items()}
        for graph, mixer, inputs in recording.cuts:
            graph.replay()
            mixed[mixer.width].copy_(mixer.run(batch, *[x[:rows] for x in inputs]))
        recording.last.replay()
        return recording.hidden[:rows]

    def _rehearse(self, size: int) -> None:
        self._network.run(self._tokens[:size], lambda mixer, *_: self._mixed[mixer.width][:size])

    def _record(self, size: int, capture: Capture) -> _Recording:
        cuts: list[_Cut] = []
        graph: torch.cuda.CUDAGraph

        def cut(mixer: Mixer, *inputs: Tensor) -> Tensor:
            nonlocal graph
            capturing.close()
            cuts.append(_Cut(graph, mixer, [_borrowed(x) for x in inputs]))
            graph = capturing.enter_context(capture())
            return self._mixed[mixer.width][:size]

        with contextlib.ExitStack() as capturing:
            graph = capturing.enter_context(capture())
            hidden = self._network.run(self._tokens[:size], cut)
        return _Recording(cuts, graph, _borrowed(hidden))


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without a claim on it, or every layer of every size would keep its own.

    The graphs keep their pool, and none runs between the one that writes this and its reader.
    """
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
