"""The device's part of a step with drafts, in stages between which the host does its own part.

A stage reads and writes only tensors, so that it can be captured in a graph of its own.
"""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from core.engine.blocks import Batches
from core.engine.capture import Capture, weak_ref_tensor
from core.engine.forward_pass import Sample, SamplerGraph
from core.engine.network import Network
from core.engine.speculation.drafter import Drafter

OverrideSamples = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(sampled, drafts, positions) -> other samples. Benchmarks set an acceptance rate with it."""


@attrs.frozen(kw_only=True)
class SharedState:
    """What all steps share. The tensors stay in place, and begin with a step's sequences."""

    network: Network
    drafter: Drafter
    override_samples: OverrideSamples | None
    rows: Tensor
    """Each sequence's sampler row."""

    newest: Tensor
    """Each sequence's newest token, which is its first row. A step leaves the next one's here."""

    acceptable: Tensor
    """[sequences x drafts]: each draft, or a value that no sample has if it must be rejected."""

    sampled: Tensor
    """[sequences x rows]: the sampler's results."""

    accepted: Tensor
    """How many drafts each sequence has accepted."""


class Stages:
    """Runs the stages of one step. Each leaves its results here for the next."""

    sampler: SamplerGraph | None = None

    def __init__(self, shared: SharedState, batches: Batches) -> None:
        self._shared, self.batches = shared, batches
        size, width = len(batches[0].spans), batches[0].draft_rows
        self.rows, self.newest = shared.rows[:size], shared.newest[:size]
        self.acceptable = shared.acceptable[: size * (width - 1)].view(size, -1)
        self.sampled, self.accepted = shared.sampled[: size * width], shared.accepted[:size]

    def draft(self) -> None:
        self.drafts = self._shared.drafter.draft(self.newest, self.rows, self.batches[0])

    def forward(self) -> None:
        network, tokens = self._shared.network, torch.cat([self.newest[:, None], self.drafts], 1)
        self.hidden = network(tokens.flatten(), self.batches)
        self.logits = network.logits(self.hidden)

    def accept(self) -> None:
        """Accept drafts for as long as each equals the token that was sampled in its place.

        A sample depends only on its logits, its seed and its position. So the tokens are those that
        plain decoding gives, and the sample that ends a run is the sequence's next token.
        """
        shared, batch, size = self._shared, self.batches[0], len(self.rows)
        sampled = self.sampled.view(size, -1)
        if shared.override_samples:
            positions = batch.positions.view_as(sampled)
            sampled = shared.override_samples(sampled, self.drafts, positions)
        accepted = (sampled[:, :-1] == self.acceptable).cumprod(1).sum(1, keepdim=True)
        self.results = torch.cat([accepted, sampled], 1)
        """For each sequence: how many drafts it has accepted, and then all of its samples."""

        tokens = sampled.clamp(min=0)
        torch.gather(tokens, 1, accepted, out=self.newest[:, None])
        self.accepted.copy_(accepted[:, 0])
        torch.add(self.accepted, 1, out=shared.network.caches.kept[:size])
        shared.drafter.absorb(tokens, self.accepted, self.hidden, self.rows, batch)

    def commit(self) -> None:
        """Apply the kept rows to the recurrent state, which the next step otherwise does."""
        self._shared.network.commit(self.batches[0])
        self._shared.network.caches.kept.zero_()

    def warm_up(self, sample: Sample | None) -> None:
        """Compile the kernels. The batches must be all padding, so that no state is written."""
        self.draft()
        self.forward()
        if sample:
            sample(self.logits)
        self.accept()
        self.commit()


class CapturedStages(Stages):
    """Replays the stages, for all steps of one shape."""

    def __init__(
        self, shared: SharedState, batches: Batches, sample: Sample | None, capture: Capture
    ) -> None:
        super().__init__(shared, batches)
        with capture() as self._draft:
            super().draft()
        with capture() as self._forward:
            super().forward()
        self.sampler = SamplerGraph.record(sample, self.logits, capture) if sample else None
        with capture() as self._accept:
            super().accept()
        with capture() as self._commit:
            super().commit()
        results = (self.drafts, self.hidden, self.logits, self.results)
        self.drafts, self.hidden, self.logits, self.results = map(weak_ref_tensor, results)

    def draft(self) -> None:
        self._draft.replay()

    def forward(self) -> None:
        self._forward.replay()

    def accept(self) -> None:
        self._accept.replay()

    def commit(self) -> None:
        self._commit.replay()
