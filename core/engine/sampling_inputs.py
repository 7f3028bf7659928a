"""What the sampling backend reads, in buffers that stay in place so that graphs can use them."""

import attrs
import torch

from core.engine.scheduler import Step
from core.engine.sequence import Sequence
from core.engine.upload import upload, upload_into
from core.models.layers import Model
from core.ops import SamplingBatch, SamplingRow
from core.text.grammar import Matcher

_GREEDY = SamplingRow()
_LEAST_TEMPERATURE = 1e-5  # Anything lower is greedy.
_MOST_TEMPERATURE = torch.finfo(torch.float32).max


@attrs.define
class _Uploaded:
    """Whose bias and history a sampler row holds."""

    sequence: Sequence
    tokens: int = 0


class SamplingInputs:
    """A sequence's history and bias are kept in its sampler row, and masks are made each step."""

    def __init__(self, model: Model, sequences: int, device: torch.device) -> None:
        self._device, self._vocabulary = device, model.vocabulary
        self._packed = SamplingBatch.pack([_GREEDY] * sequences).to(device)
        self._histories = torch.empty(
            sequences, model.max_context, dtype=torch.int32, device=device
        )
        self._biases = torch.empty(sequences, model.vocabulary, dtype=torch.float32, device=device)
        words = model.sampling.mask_words
        self._masks = torch.empty(sequences, words, dtype=torch.int32, device=device)
        self._uploaded: dict[int, _Uploaded] = {}

    def padding(self, size: int) -> SamplingBatch:
        """The batch that a graph is captured with. `prepare` then refills its tensors."""
        return self._batch([_GREEDY] * size)

    def prepare(self, step: Step, size: int) -> SamplingBatch:
        """Upload a row for each sampled sequence, padded to `size`.

        All their earlier tokens must have been read, since masks and penalties depend on them.
        """
        live = {
            row: (step.sequences[index], step.sampler_rows[index])
            for row, index in enumerate(step.sample_indices)
            if not step.sequences[index].finish_reason
        }
        self._update_rows(list(live.values()))
        matchers = {
            row: sequence.matcher for row, (sequence, _) in live.items() if sequence.matcher
        }
        if matchers:
            self._upload_masks(list(matchers.values()))
        mask_of = {row: place for place, row in enumerate(matchers)}

        rows = [_GREEDY] * size
        for row, (sequence, sampler_row) in live.items():
            rows[row] = self._row(sequence, sampler_row, mask_of.get(row, -1))
        upload_into(self._packed[:size], SamplingBatch.pack(rows))
        return self._batch(rows)

    def _batch(self, rows: list[SamplingRow]) -> SamplingBatch:
        return SamplingBatch(
            rows=tuple(rows),
            packed=self._packed[: len(rows)],
            histories=self._histories,
            biases=self._biases,
            masks=self._masks,
        )

    def _row(self, sequence: Sequence, sampler_row: int, mask: int) -> SamplingRow:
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
            position=len(sequence.tokens),
            prompt_length=sequence.prompt_length,
            history=sampler_row if params.has_penalties else -1,
            bias=sampler_row if params.logit_bias else -1,
            mask=mask,
        )

    def _upload_masks(self, matchers: list[Matcher]) -> None:
        target = self._masks[: len(matchers)]
        masks = torch.empty_like(target, device="cpu", pin_memory=target.is_cuda)
        matchers[0].owner.fill_masks(matchers, masks.numpy())
        upload_into(target, masks)

    def _update_rows(self, owners: list[tuple[Sequence, int]]) -> None:
        """Upload the bias of a sequence that is new to its row, and what its history lacks."""
        places: list[int] = []
        tokens: list[int] = []
        for sequence, sampler_row in owners:
            params, held = sequence.params, self._uploaded.get(sampler_row)
            if not (params.has_penalties or params.logit_bias):
                continue
            if held is None or held.sequence is not sequence:
                held = self._uploaded[sampler_row] = _Uploaded(sequence)
                if bias := params.logit_bias:
                    values = upload(list(bias.values()), self._device, torch.float32)
                    self._biases[sampler_row].zero_()[upload(list(bias), self._device)] = values
            if params.has_penalties:
                first = sampler_row * self._histories.shape[1]
                places += range(first + held.tokens, first + len(sequence.tokens))
                tokens += sequence.tokens[held.tokens :]
                held.tokens = len(sequence.tokens)
        if places:
            both = upload(places + tokens, self._device).view(2, -1)
            self._histories.view(-1)[both[0]] = both[1].int()
