"""Decode steps as CUDA graphs: for each batch size, one of the model and one of the sampler."""

import bisect
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from core.engine.blocks import Batches
from core.engine.capture import Capture, capture_sizes, weak_ref_tensor
from core.engine.forward_pass import ForwardPass, Sample, SamplerGraph
from core.engine.network import Network
from core.engine.scheduler import Step
from core.ops import PADDING, Batch


@attrs.frozen
class _Graphs:
    tokens: Tensor
    batches: Batches
    forward: torch.cuda.CUDAGraph
    hidden: Tensor
    logits: Tensor
    sampler: SamplerGraph | None
    """None if the sampler cannot be captured."""


class DecodeGraphs:
    def __init__(
        self,
        network: Network,
        sample: Sample | None,
        sizes: Sequence[int],
        context_pages: int,
        device: torch.device,
    ) -> None:
        self._sizes = sizes
        tokens = torch.zeros(sizes[-1], dtype=torch.int64, device=device)
        groups = network.caches.layout.windows

        def padding(size: int) -> Batch:
            batch = Batch.pack([PADDING] * size, device, context_pages)
            return attrs.evolve(batch, is_settled=True)

        batches = {size: [padding(size) for _ in groups] for size in sizes}

        def decode(size: int) -> tuple[Tensor, Tensor]:
            """Run one decode step. Its rows are all padding here, so it writes no state."""
            hidden = network(tokens[:size], batches[size])
            return hidden, network.logits(hidden)

        def warm_up(size: int) -> None:
            _, logits = decode(size)
            if sample:
                sample(logits)

        def record(size: int, capture: Capture) -> _Graphs:
            with capture() as forward:
                hidden, logits = decode(size)
            sampler = SamplerGraph.record(sample, logits, capture) if sample else None
            hidden, logits = weak_ref_tensor(hidden), weak_ref_tensor(logits)
            return _Graphs(tokens[:size], batches[size], forward, hidden, logits, sampler)

        self._graphs = capture_sizes(sizes, warm_up, record, device)

    def forward(self, step: Step, tokens: Tensor) -> ForwardPass:
        rows = len(tokens)
        size = self._sizes[bisect.bisect_left(self._sizes, rows)]
        captured = self._graphs[size]
        captured.tokens[:rows].copy_(tokens)
        # Padding rows are routed too. Equal ones all go to the same experts.
        if rows < size:
            captured.tokens[rows:].zero_()
        for batch, spans in zip(captured.batches, step.group_spans, strict=True):
            batch.refill([*spans, *[PADDING] * (size - rows)])
        captured.forward.replay()
        logits = captured.logits[:rows]
        return ForwardPass(step, captured.batches, captured.hidden, logits, captured.sampler)
