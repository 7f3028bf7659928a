"""What a launched forward pass leaves for the rest of its step."""

from collections.abc import Callable
from typing import NamedTuple, Self

import attrs
import torch
from torch import Tensor

from core.engine.blocks import Batches
from core.engine.capture import Capture, weak_ref_tensor
from core.engine.scheduler import Step

Sample = Callable[[Tensor], Tensor]
"""Runs the sampler on logits, with inputs that stay in place."""


class SamplerGraph(NamedTuple):
    """It is apart from the model's, so that the host can compute masks during the forward pass."""

    graph: torch.cuda.CUDAGraph
    results: Tensor

    @classmethod
    def record(cls, sample: Sample, logits: Tensor, capture: Capture) -> Self:
        with capture() as graph:
            return cls(graph, weak_ref_tensor(sample(logits)))


@attrs.frozen
class ForwardPass:
    """The next forward pass, of any size, may overwrite its tensors."""

    step: Step
    batches: Batches
    hidden: Tensor
    """Every row, for `Network.logits`. After a graph, it and the batches may have padding."""

    logits: Tensor
    """[sampled rows, vocabulary]"""

    sampler: SamplerGraph | None = None
