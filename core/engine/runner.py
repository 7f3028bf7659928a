"""Running one step on the device, without waiting for it: a forward pass, and then sampling."""

import gc
from collections.abc import Iterator
from itertools import accumulate

import attrs
import torch
from torch import Tensor

from core.checkpoint.parameters import Read
from core.cuda import CAPTURE_LOCK
from core.engine.decode import DecodeGraphs
from core.engine.logprobs import Logprobs, LogprobsCopy
from core.engine.network import Network
from core.engine.prefill import EagerPrefill, PiecewiseGraphs
from core.engine.sampling_inputs import SamplingInputs
from core.engine.scheduler import Step
from core.engine.upload import upload
from core.models.layers import Model
from core.ops import Batch
from core.planning.graphs import prefill_sizes
from core.selection.selection import Selection


@attrs.frozen
class ForwardPass:
    """A step whose forward pass has been launched. The next one may overwrite its tensors."""

    step: Step
    logits: Tensor
    """[sampled sequences, vocabulary]"""

    hidden: Tensor | None
    """Every row's final residual stream, or None after a decode graph."""


@attrs.frozen
class PendingStep:
    """A step that has been launched, and whose sampled tokens the host has not read yet."""

    step: Step
    tokens: Tensor
    """The next step's inputs. A row that could not be sampled has token 0 here."""

    _results: Tensor
    _logprobs: LogprobsCopy | None
    _copied: torch.cuda.Event | None

    def read(self) -> list[int]:
        """Wait for the sampler's result of each sampled sequence."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._results.tolist()

    def logprobs(self, row: int, likeliest: int) -> Logprobs:
        assert self._logprobs is not None
        return self._logprobs.read(row, likeliest)


class Runner:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self._device, self._on_gpu = selection.device.torch_device, selection.device.is_gpu
        self._head_rows = model.head.request.max_rows
        self._selection, self._ranks = selection, selection.ranks
        self._network = Network(selection, model, read)
        self._sampler = selection.build(model.sampling)
        self._inputs = SamplingInputs(model, selection.memory.max_batch, self._device)
        # Wait for all ranks here, since loading can outlast an all-reduce's timeout.
        if self._ranks:
            self._ranks.exchange("loading", None)
        self._prefill = EagerPrefill(self._network, prefill_sizes(model) if self._on_gpu else ())
        if selection.memory.prefill_graph_bytes:
            self._prefill = PiecewiseGraphs(self._network, prefill_sizes(model), self._device)
        self._graphs = None
        if sizes := selection.memory.graph_sizes:
            is_capturable = selection.choices[model.sampling].winner.backend.capturable
            sample = self._sample_padding if is_capturable else None
            pages = model.context_pages
            self._graphs = DecodeGraphs(self._network, sample, sizes, pages, self._device)

    def forward(self, step: Step, last: PendingStep | None = None) -> ForwardPass:
        """Launch the model. Placeholders are filled from `last`, which may still be running."""
        self._network.caches.copy(step.copies)
        tokens = self._tokens(step, last)
        if self._graphs and step.is_decode:
            return ForwardPass(step, self._graphs.forward(tokens, step.group_spans), None)
        forward = self._network if step.is_decode else self._prefill
        batches = [Batch.pack(spans, self._device) for spans in step.group_spans]
        sampled = hidden = forward(tokens, batches)
        if not step.is_decode:
            ends = list(accumulate(span.count for span in step.spans))
            sampled = hidden[upload([ends[i] - 1 for i in step.sample_indices], self._device)]
        # A step in the middle of a prompt has no logits, and backends need not take zero rows.
        return ForwardPass(step, self._network.head(sampled) if len(sampled) else sampled, hidden)

    def sample(self, forward: ForwardPass) -> PendingStep:
        """Launch the sampler. The step before this one must have been read."""
        step, logprobs = forward.step, None
        results = self._sample(forward) if step.sample_indices else upload([], self._device)
        tokens = results.clamp(min=0)
        if counts := [s.params.logprobs for s in step.sampled if s.params.logprobs is not None]:
            logprobs = LogprobsCopy.start(forward.logits, tokens, max(counts))
        on_host = results.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return PendingStep(step, tokens, on_host, logprobs, copied)

    def logits_of(self, hidden: Tensor) -> Iterator[Tensor]:
        """Yield the logits of any rows of a forward pass, a few at a time."""
        return map(self._network.head, hidden.split(self._head_rows))

    def abandon(self) -> None:
        self._network.is_abandoned = True

    def close(self) -> None:
        """Let go of all device and pinned memory, even if a traceback still holds these objects."""
        with CAPTURE_LOCK:
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            self._graphs = None
            for part in (self._inputs, self._prefill, self._network.caches, self._network):
                vars(part).clear()
            del self._sampler
            release_memory(self._selection)

    def _sample(self, forward: ForwardPass) -> Tensor:
        rows = len(forward.logits)
        if forward.hidden is None and self._graphs and self._graphs.has_sampler:
            batch = self._inputs.prepare(forward.step, self._graphs.size_for(rows))
            results = self._graphs.sample(rows)
        else:
            batch = self._inputs.prepare(forward.step, rows)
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
        if step.is_decode and step.placeholders == {row: row for row in range(len(step.spans))}:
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
