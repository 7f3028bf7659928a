"""Running one step on the device, without waiting for it: a forward pass, and then sampling."""

import gc
from collections.abc import Iterator
from itertools import accumulate

import attrs
import torch
from torch import Tensor

from core.checkpoint.parameters import Read
from core.cuda import CAPTURE_LOCK
from core.cuda.background import compiling_in_background
from core.engine.decode import DecodeGraphs
from core.engine.forward_pass import ForwardPass
from core.engine.logprobs import Logprobs, LogprobsCopy
from core.engine.network import Network
from core.engine.prefill import EagerPrefill, PiecewiseGraphs
from core.engine.sampling_inputs import SamplingInputs
from core.engine.scheduler import Step
from core.engine.sequence import Sequence
from core.engine.speculation.drafter import Drafter
from core.engine.speculation.mtp import MtpDrafter
from core.engine.speculation.ngram import NgramDrafter
from core.engine.speculation.stages import OverrideSamples
from core.engine.speculation.verifier import DraftVerifier
from core.engine.upload import Download, upload
from core.models.layers import Model
from core.ops import Batch
from core.planning.graphs import prefill_sizes
from core.selection.selection import Selection


@attrs.frozen
class PendingStep:
    """A step that has been launched, and whose sampled tokens the host has not read yet."""

    step: Step
    tokens: Tensor
    """Each sampled row's token. A row that could not be sampled has token 0 here."""

    _results: Download
    _logprobs: LogprobsCopy | None

    def read(self) -> list[list[int]]:
        """Wait for each sampled sequence's accepted drafts, and the sampler's result after them."""
        rows = self._results.read()
        return (
            [samples[: 1 + accepted] for accepted, *samples in rows] if self.step.drafts else rows
        )

    def logprobs(self, place: int, depth: int, likeliest: int) -> Logprobs:
        assert self._logprobs is not None
        return self._logprobs.read(place * (1 + self.step.drafts) + depth, likeliest)


class Runner:
    def __init__(
        self,
        selection: Selection,
        model: Model,
        read: Read,
        override_samples: OverrideSamples | None = None,
    ) -> None:
        self._device, self._on_gpu = selection.device.torch_device, selection.device.is_gpu
        self._head_rows, max_batch = model.scored_rows, selection.memory.max_batch
        self._selection, self._ranks = selection, selection.ranks
        with compiling_in_background() as compilation:
            self._network = Network(selection, model, read)
            self._sampler = selection.build(model.sampling)
            compilation.start_ahead()
        self._inputs = SamplingInputs(model, max_batch, self._device)
        # Wait for all ranks here, since loading can outlast an all-reduce's timeout.
        if self._ranks:
            self._ranks.exchange("loading", None)
        self._prefill = EagerPrefill(self._network, prefill_sizes(model) if self._on_gpu else ())
        if selection.memory.prefill_graph_bytes:
            self._prefill = PiecewiseGraphs(self._network, prefill_sizes(model), self._device)
        is_capturable = selection.choices[model.sampling].winner.backend.capturable
        sample = self._sample_padding if is_capturable else None
        self._graphs = self._verifier = None
        if sizes := selection.memory.graph_sizes:
            pages = model.context_pages
            self._graphs = DecodeGraphs(self._network, sample, sizes, pages, self._device)
        if model.speculation:
            drafter = self._drafter(model, max_batch)
            self._verifier = DraftVerifier(
                self._network, drafter, model, max_batch, override_samples
            )
            if self._on_gpu:
                self._verifier.warm_up(sample, captures=bool(sizes))

    def forward(self, step: Step, last: PendingStep | None = None) -> ForwardPass:
        """Launch the model. Placeholders are filled from `last`, which may still be running."""
        if self._verifier:
            self._verifier.commit_before(step)
        self._network.caches.copy(step.copies)
        if self._verifier and step.drafts:
            newest = None if last and last.step.drafts else self._tokens(step, last)
            return self._verifier.forward(step, newest)
        tokens = self._tokens(step, last)
        if self._graphs and step.is_decode:
            return self._graphs.forward(step, tokens)
        forward = self._network if step.is_decode else self._prefill
        batches = [Batch.pack(spans, self._device) for spans in step.group_spans]
        sampled = hidden = forward(tokens, batches)
        if not step.is_decode:
            ends = list(accumulate(span.count for span in step.spans))
            sampled = hidden[upload([ends[i] - 1 for i in step.sample_indices], self._device)]
        # A step in the middle of a prompt has no logits, and backends need not take zero rows.
        logits = self._network.logits(sampled) if len(sampled) else sampled
        return ForwardPass(step, batches, hidden, logits)

    def sample(self, forward: ForwardPass) -> PendingStep:
        """Launch the sampler. The step before this one must have been read."""
        step, verifier, logprobs = forward.step, self._verifier, None
        drafts: list[list[int]] = [[] for _ in step.sample_indices]
        if verifier and step.drafts:
            drafts = list(map(Sequence.acceptable, step.sequences, verifier.read_drafts()))
        padded = self._sample(forward, drafts) if drafts else upload([], self._device)
        sampled = padded[: len(forward.logits)]
        tokens = sampled.clamp(min=0)
        if counts := [s.params.logprobs for s in step.sampled if s.params.logprobs is not None]:
            logprobs = LogprobsCopy.start(forward.logits, tokens, max(counts))
        # This comes last, since its graph may overwrite the sampler's results.
        results = verifier.accept(padded, drafts) if verifier and step.drafts else sampled[:, None]
        pending = PendingStep(step, tokens, Download.start(results), logprobs)
        if verifier and not step.drafts:
            verifier.follow(forward, tokens)
        return pending

    def logits_of(self, hidden: Tensor) -> Iterator[Tensor]:
        """Yield the logits of any rows of a forward pass, a few at a time."""
        return map(self._network.logits, hidden.split(self._head_rows))

    def abandon(self) -> None:
        self._network.is_abandoned = True

    def close(self) -> None:
        """Let go of all device and pinned memory, even if a traceback still holds these objects."""
        with CAPTURE_LOCK:
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            self._graphs = None
            caches, head = self._network.caches, self._network.draft_head
            for part in (self._verifier, head, self._inputs, self._prefill, caches, self._network):
                if part is not None:
                    vars(part).clear()
            del self._sampler
            release_memory(self._selection)

    def _drafter(self, model: Model, max_batch: int) -> Drafter:
        if model.draft_head:
            return MtpDrafter(self._network, max_batch, self._device)
        return NgramDrafter(self._inputs.histories, model.page_size)

    def _sample(self, forward: ForwardPass, drafts: list[list[int]]) -> Tensor:
        """Return a result for each sampled row, and after a graph for its padding too."""
        if captured := forward.sampler:
            batch = self._inputs.prepare(forward.step, len(captured.results), drafts)
            captured.graph.replay()
            results = captured.results
        else:
            batch = self._inputs.prepare(forward.step, len(forward.logits), drafts)
            results = self._sampler(forward.logits, batch)
        if self._ranks and any(row.temperature for row in batch.rows):
            # Use rank 0's tokens: it may have another seed, and another GPU may round differently.
            return self._ranks.all_gather(results)[0]
        return results

    def _sample_padding(self, logits: Tensor) -> Tensor:
        return self._sampler(logits, self._inputs.padding(len(logits)))

    def _tokens(self, step: Step, last: PendingStep | None) -> Tensor:
        if last is None or not step.placeholders:
            return upload(step.tokens(), self._device)
        if not step.has_prompts and step.placeholders == {i: i for i in range(len(step.spans))}:
            return last.tokens[: len(step.spans)]
        both = upload([*step.placeholders, *step.placeholders.values()], self._device)
        rows, places = both.chunk(2)
        known = upload(step.tokens(), self._device)
        return known.index_copy_(0, rows, last.tokens.index_select(0, places))


def release_memory(selection: Selection) -> None:
    """Free the memory of the expert pools, and of any layers that have been dropped."""
    with CAPTURE_LOCK:
        selection.pools.release()
        gc.collect()
        if selection.device.is_gpu:
            torch.cuda.empty_cache()
