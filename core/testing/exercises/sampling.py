"""Sampling. Its noise is part of the contract, so a backend must give the reference's tokens."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from core import ops
from core.testing.exercises.base import Call, Exercise

_HISTORIES, _HISTORY_LENGTH = 3, 600
_FAVOURITES = 12
"""Histories and biases name only so many tokens, and these get high logits, so that both matter."""

# The penalties are exact in binary, so that the order of their roundings breaks no tie.
_KINDS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.75, "top_k": 20, "top_p": 0.8},
    {},
    {"temperature": 2.0, "top_p": 0.9},
    {"history": 0, "repetition_penalty": 2.0},
    {"temperature": 8.0, "top_k": 2},
    {"temperature": 1.0},
    {"history": 1, "frequency_penalty": 0.125},
    {"temperature": 4.0, "min_p": 0.25},
    {"bias": 0},
    {"temperature": 4.0, "mask": 0, "top_p": 0.05},
    {"history": 2, "presence_penalty": 4.0},
    {"mask": 1},
    {"temperature": 2.0, "top_k": 3000, "top_p": 0.5, "min_p": 0.001, "bias": 1, "mask": 1},
    {"temperature": 1.0, "top_k": 5, "history": 1, "presence_penalty": 1.5, "bias": 0},
    {"temperature": 1.0, "top_p": 0.5, "mask": 2},  # This mask allows nothing.
)
_VARIED_ROWS = 64
"""The reference samples row by row, so past this many only the last few are not greedy."""


class SamplingExercise(Exercise[ops.SamplingRequest]):
    samples = ({"vocabulary": 1024}, {"vocabulary": 17_003})

    def step(self, rows: int) -> list[Call]:
        return [Call(f"{rows} row(s)", lambda: self._arguments(rows))]

    def edge_calls(self) -> Iterator[Call]:
        rows = min(len(_KINDS), self.reach.rows)

        def tied() -> tuple[Tensor, ops.SamplingBatch]:
            logits, batch = self._arguments(rows)
            return logits.clamp(max=1).round(), batch

        yield Call(f"{rows} row(s) of tied logits", tied)

    def _arguments(self, rows: int) -> tuple[Tensor, ops.SamplingBatch]:
        request, rng = self.request, self.rng
        vocabulary, where = request.vocabulary, rng.where
        favourites = [vocabulary - 1, *(rng.below(vocabulary) for _ in range(_FAVOURITES - 1))]
        logits = rng.normal(rows, vocabulary, dtype=request.dtype, scale=2)
        logits[:, favourites] += 8
        for row, value in zip(range(16, rows, 8), (math.nan, math.inf, -math.inf), strict=False):
            logits[row, rng.below(vocabulary)] = value

        picks = rng.normal(_HISTORIES, _HISTORY_LENGTH, dtype=torch.float32, scale=3).abs().long()
        histories = torch.tensor(favourites, device=where)[picks.clamp(max=_FAVOURITES - 1)]
        biases = rng.normal(2, vocabulary, dtype=torch.float32, scale=2)
        biases[0, favourites[1::2]] = -math.inf
        masks = rng.normal(3, request.mask_words, dtype=torch.float32).view(torch.int32)
        masks[2] = 0

        first = rng.below(len(_KINDS))
        each = [
            self._row(_KINDS[(first + row) % len(_KINDS)])
            if row < _VARIED_ROWS or row >= rows - len(_KINDS)
            else ops.SamplingRow()
            for row in range(rows)
        ]
        return logits, ops.SamplingBatch(
            rows=tuple(each),
            packed=ops.SamplingBatch.pack(each).to(where),
            histories=histories.int(),
            biases=biases,
            masks=masks,
        )

    def _row(self, kind: dict[str, Any]) -> ops.SamplingRow:
        position = 1 + self.rng.below(_HISTORY_LENGTH)
        return ops.SamplingRow(
            seed=self.rng.below(2**62) * 4,
            position=position,
            prompt_length=max(1, position - self.rng.below(40)),
            **kind,
        )
