"""What the sampling backend reads, in buffers that stay in place so that graphs can use them."""

from typing import NamedTuple

import torch

from core.engine.histories import Histories
from core.engine.scheduler import Step
from core.engine.sequence import Sequence
from core.engine.upload import upload, upload_into
from core.models.layers import Model
from core.ops import SamplingBatch, SamplingRow
from core.planning.graphs import verify_shapes

_GREEDY = SamplingRow()
_LEAST_TEMPERATURE = 1e-5  # Anything lower is greedy.
_MOST_TEMPERATURE = torch.finfo(torch.float32).max


class _Sampled(NamedTuple):
    place: int
    """Among the step's sampled sequences."""

    sequence: Sequence
    sampler_row: int
    drafts: list[int]


class SamplingInputs:
    """A sequence's history and bias are kept in its sampler row, and masks are made each step."""

    def __init__(self, model: Model, sequences: int, device: torch.device) -> None:
        self._device, self._vocabulary = device, model.vocabulary
        with_drafts = (size * (1 + drafts) for size, drafts in verify_shapes(model, sequences))
        rows, words = max([sequences, *with_drafts]), model.sampling.mask_words
        self._packed = SamplingBatch.pack([_GREEDY] * rows).to(device)
        self._masks = torch.empty(rows, words, dtype=torch.int32, device=device)
        self.histories = Histories(sequences, model.max_context, device)
        self._biases = torch.empty(sequences, model.vocabulary, dtype=torch.float32, device=device)
        self._bias_owners: dict[int, Sequence] = {}

    def padding(self, size: int) -> SamplingBatch:
        """The batch that a graph is captured with. `prepare` then refills its tensors."""
        return self._batch([_GREEDY] * size)

    def prepare(self, step: Step, size: int, drafts: list[list[int]]) -> SamplingBatch:
        """Upload a row for each sampled sequence and each of its `drafts`, padded to `size`.

        All their earlier tokens must have been read, since masks and penalties depend on them. A
        sequence's list of drafts is cut where its grammar does not let them be accepted.
        """
        live = [
            _Sampled(place, step.sequences[index], step.sampler_rows[index], drafts[place])
            for place, index in enumerate(step.sample_indices)
            if not step.sequences[index].finish_reason
        ]
        width = 1 + step.drafts
        first_masks = self._upload_masks(live, width)
        self.histories.update(each[1:] for each in live if each.sequence.params.has_penalties)

        rows = [_GREEDY] * size
        for place, sequence, sampler_row, run in live:
            self._upload_bias(sequence, sampler_row)
            for depth in range(1 + len(run)):
                mask = first_masks[place] + depth if sequence.matcher else -1
                rows[place * width + depth] = self._row(sequence, sampler_row, depth, mask)
        upload_into(self._packed[:size], SamplingBatch.pack(rows))
        return self._batch(rows)

    def _batch(self, rows: list[SamplingRow]) -> SamplingBatch:
        return SamplingBatch(
            rows=tuple(rows),
            packed=self._packed[: len(rows)],
            histories=self.histories.tokens,
            biases=self._biases,
            masks=self._masks,
        )

    def _row(self, sequence: Sequence, sampler_row: int, depth: int, mask: int) -> SamplingRow:
        """The row of the token after the sequence and `depth` of its drafts."""
        params = sequence.params
        is_greedy = params.temperature < _LEAST_TEMPERATURE
        return SamplingRow(
            seed=sequence.seed,
            temperature=0.0 if is_greedy else min(params.temperature, _MOST_TEMPERATURE),
            top_k=params.top_k if params.top_k < self._vocabulary else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            position=len(sequence.tokens) + depth,
            prompt_length=sequence.prompt_length,
            history=sampler_row if params.has_penalties else -1,
            bias=sampler_row if params.logit_bias else -1,
            mask=mask,
        )

    def _upload_masks(self, live: list[_Sampled], width: int) -> dict[int, int]:
        """Give each sequence with a grammar `width` masks. Return the first, by its place."""
        guided = {each.place: (m, each.drafts) for each in live if (m := each.sequence.matcher)}
        if not guided:
            return {}
        matchers, runs = zip(*guided.values(), strict=True)
        target = self._masks[: len(guided) * width].view(len(guided), width, -1)
        masks = torch.empty_like(target, device="cpu", pin_memory=target.is_cuda)
        counts = matchers[0].owner.fill_draft_masks(matchers, runs, masks.numpy())
        upload_into(target, masks)
        for run, count in zip(runs, counts, strict=True):
            del run[count:]
        return {place: index * width for index, place in enumerate(guided)}

    def _upload_bias(self, sequence: Sequence, sampler_row: int) -> None:
        bias = sequence.params.logit_bias
        if bias and self._bias_owners.get(sampler_row) is not sequence:
            self._bias_owners[sampler_row] = sequence
            values = upload(list(bias.values()), self._device, torch.float32)
            self._biases[sampler_row].zero_()[upload(list(bias), self._device)] = values
