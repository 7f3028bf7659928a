"""Running one step on the device, without waiting for it."""

import gc
from collections.abc import Iterator
from itertools import accumulate

import attrs
import torch
from torch import Tensor

from core.checkpoint.parameters import Read
from core.cuda import CAPTURE_LOCK
from core.engine.decode import DecodeGraphs
from core.engine.network import Network
from core.engine.prefill import EagerPrefill, PiecewiseGraphs
from core.engine.sampling import Sampling, seeded_uniform
from core.engine.scheduler import Step
from core.models.layers import Model
from core.ops import Batch
from core.planning.graphs import prefill_sizes
from core.selection.selection import Selection


@attrs.frozen
class PendingStep:
    """A step that has been launched, and whose sampled tokens the host has not read yet."""

    step: Step
    tokens: Tensor
    _on_host: Tensor
    _copied: torch.cuda.Event | None

    def read_tokens(self) -> list[int]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()


class Runner:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self._device, self._on_gpu = selection.device.torch_device, selection.device.is_gpu
        self._head_rows = model.head.request.max_rows
        self._selection, self._ranks = selection, selection.ranks
        self._network = Network(selection, model, read)
        # Wait for all ranks here, since loading can outlast an all-reduce's timeout.
        if self._ranks:
            self._ranks.exchange("loading", None)
        self._prefill = EagerPrefill(self._network, prefill_sizes(model) if self._on_gpu else ())
        if selection.memory.prefill_graph_bytes:
            self._prefill = PiecewiseGraphs(self._network, prefill_sizes(model), self._device)
        self._graphs = None
        if sizes := selection.memory.graph_sizes:
            self._graphs = DecodeGraphs(self._network, sizes, model.context_pages, self._device)

    def launch(
        self, step: Step, sampling: Sampling, last: PendingStep | None = None
    ) -> PendingStep:
        """Launch a step. Its placeholders are filled from `last`, which may still be running."""
        logits = self.next_logits(step, last)
        if sampling.temperature == 0 or not step.sample_indices:
            sampled = logits.argmax(1)
        else:
            spans, sequences = step.spans, step.sequences
            uniforms = [
                seeded_uniform(sequences[i].seed, spans[i].start + spans[i].count)
                for i in step.sample_indices
            ]
            sampled = sampling.sample(logits, self._upload(uniforms, torch.float64))
            if self._ranks:  # Use rank 0's tokens, since another GPU may round differently.
                sampled = self._ranks.all_gather(sampled)[0]
        on_host = sampled.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return PendingStep(step, sampled, on_host, copied)

    def next_logits(self, step: Step, last: PendingStep | None = None) -> Tensor:
        """Run the step, and return logits [sampled sequences, vocabulary]."""
        tokens = self._tokens(step, last)
        if self._graphs and step.is_decode:
            return self._graphs(tokens, step.spans)
        hidden = self._hidden(step, tokens)
        if not step.is_decode:
            ends = list(accumulate(span.count for span in step.spans))
            hidden = hidden[self._upload([ends[i] - 1 for i in step.sample_indices])]
        # A step in the middle of a prompt has no logits, and backends need not take zero rows.
        return self._network.head(hidden) if step.sample_indices else hidden

    def all_logits(self, step: Step) -> Iterator[Tensor]:
        """Yield the logits of every row, a few rows at a time. Read them before the next step."""
        hidden = self._hidden(step, self._tokens(step))
        return map(self._network.head, hidden.split(self._head_rows))

    def close(self) -> None:
        """Let go of all device and pinned memory, even if a traceback still holds these objects."""
        with CAPTURE_LOCK:
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            self._graphs = None
            vars(self._prefill).clear()
            vars(self._network).clear()
            release_memory(self._selection)

    def _hidden(self, step: Step, tokens: Tensor) -> Tensor:
        forward = self._network if step.is_decode else self._prefill
        return forward(tokens, Batch.pack(step.spans, self._device))

    def _tokens(self, step: Step, last: PendingStep | None = None) -> Tensor:
        if last is None or not step.placeholders:
            return self._upload(step.tokens())
        if step.is_decode and step.placeholders == {row: row for row in range(len(step.spans))}:
            return last.tokens[: len(step.spans)]
        rows, places = self._upload([*step.placeholders, *step.placeholders.values()]).chunk(2)
        return self._upload(step.tokens()).index_copy_(0, rows, last.tokens.index_select(0, places))

    def _upload(self, values: list[int] | list[float], dtype: torch.dtype = torch.int64) -> Tensor:
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return host.pin_memory().to(self._device, non_blocking=True) if self._on_gpu else host


def release_memory(selection: Selection) -> None:
    """Free the memory of the expert pools, and of any layers that have been dropped."""
    with CAPTURE_LOCK:
        selection.pools.release()
        gc.collect()
        if selection.device.is_gpu:
            torch.cuda.empty_cache()
