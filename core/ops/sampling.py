"""Choosing each row's next token from its logits.

A row's scores are its logits in float32 after the mask, the bias and the penalties, in that order.
Tokens rank by score, and equal ones by their id. A greedy row takes the first. Any other row keeps
the tokens that pass min-p, top-k and top-p, in that order, and samples among them by the Gumbel-max
trick: the winner has the highest `score / temperature + noise`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Protocol

import attrs
import numpy as np
import torch
from torch import Tensor

from core.ops.request import Request, positive

NOT_FINITE, NOTHING_ALLOWED = -1, -2
"""A row's result if one of its logits is NaN or infinite, or else if all its scores are -inf."""


@attrs.frozen(kw_only=True)
class SamplingRequest(Request["Sampler"]):
    op = "sampling"

    vocabulary: int = attrs.field(validator=positive)

    @property
    def mask_words(self) -> int:
        return -(-self.vocabulary // 32)


@attrs.frozen(kw_only=True)
class SamplingRow:
    """One row's parameters. The defaults are those of a greedy row."""

    seed: int = 0
    top_p: float = 1.0
    """Keep the fewest tokens that have this share of the probability that top-k has left."""

    temperature: float = 0.0
    """0 is greedy."""

    top_k: int = 0
    """0 keeps all."""

    min_p: float = 0.0
    """Drop the tokens whose probability is below this share of the highest."""

    repetition_penalty: float = 1.0
    """Divides a positive score, and multiplies any other, of a token in the prompt or the reply."""

    frequency_penalty: float = 0.0
    """Is subtracted for each time that the token is in the reply."""

    presence_penalty: float = 0.0
    """Is subtracted last, if the token is in the reply."""

    position: int = 0
    """The new token's place, which is the length of the prompt and of the reply so far."""

    prompt_length: int = 0
    history: int = -1
    """Its row of the batch's `histories`. With -1 it has no penalties."""

    bias: int = -1
    """Its row of `biases`, or -1."""

    mask: int = -1
    """Its row of `masks`, or -1."""


_WIDE = {"seed": np.uint64, "top_p": np.float64}
ROW_LAYOUT = np.dtype(
    [
        (field.name, _WIDE.get(field.name, np.int32 if field.type is int else np.float32))
        for field in attrs.fields(SamplingRow)
    ],
    align=True,
)
"""A `SamplingRow` as a C struct of 64 bytes, in which only `seed` and `top_p` have 64 bits."""

_row_values = operator.attrgetter(*attrs.fields_dict(SamplingRow))


@attrs.frozen(kw_only=True, eq=False)
class SamplingBatch:
    """The parameters of a call. A backend that reads only the tensors can be captured."""

    rows: tuple[SamplingRow, ...]
    """The host's copy, for backends that are not captured."""

    packed: Tensor
    """uint8 [rows, 64]: each row in `ROW_LAYOUT`."""

    histories: Tensor
    """int32 [any, any]: a sequence's tokens. Those from its `position` on mean nothing."""

    biases: Tensor
    """float32 [any, vocabulary], which may hold -inf."""

    masks: Tensor
    """int32 [any, mask_words]: token t is allowed if bit t % 32 of word t // 32 is set."""

    @staticmethod
    def pack(rows: Sequence[SamplingRow]) -> Tensor:
        """Lay the rows out for `packed`, on the host."""
        records = np.zeros(len(rows), ROW_LAYOUT)
        records[:] = list(map(_row_values, rows))
        return torch.from_numpy(records.view(np.uint8)).view(len(rows), -1)


class Sampler(Protocol):
    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """From logits [rows, vocabulary], with any stride between rows, to int64 tokens [rows]."""


def reference_sampler(logits: Tensor, batch: SamplingBatch) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    for row, its_scores in zip(batch.rows, scores, strict=True):
        _adjust(its_scores, row, batch)
    best, tokens = scores.max(1)
    for index, row in enumerate(batch.rows):
        if row.temperature:
            tokens[index] = _sample(scores[index], row)
    tokens.masked_fill_(best == -math.inf, NOTHING_ALLOWED)
    lowest, highest = logits.aminmax(dim=1)
    return tokens.masked_fill_(~(lowest.isfinite() & highest.isfinite()), NOT_FINITE)


def reference_sampler_workspace(request: SamplingRequest) -> int:
    """All the rows' scores, and a dozen 64-bit vectors for the row that is being sampled."""
    return (4 * request.max_rows + 12 * 8) * request.vocabulary


def _adjust(scores: Tensor, row: SamplingRow, batch: SamplingBatch) -> None:
    """Turn a row's logits into its scores, in place."""
    if row.mask >= 0:
        bits = batch.masks[row.mask, :, None] >> torch.arange(32, device=scores.device) & 1
        scores.masked_fill_(bits.flatten()[: len(scores)] == 0, -math.inf)
    if row.bias >= 0:
        scores += batch.biases[row.bias]
    if row.history >= 0:
        history = batch.histories[row.history, : row.position].long()
        # A GPU would divide by a plain number by multiplying with its rounded reciprocal.
        seen, penalty = scores[history], scores.new_full((), row.repetition_penalty)
        scores[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
        reply = history[row.prompt_length :]
        counts = torch.zeros_like(scores).index_add_(0, reply, scores.new_ones(len(reply)))
        scores -= row.frequency_penalty * counts
        scores -= row.presence_penalty * counts.clamp(max=1)


def _sample(scores: Tensor, row: SamplingRow) -> Tensor:
    tokens = torch.arange(len(scores), device=scores.device)
    if row.top_k or row.top_p < 1:
        scores, tokens = scores.sort(descending=True, stable=True)
        scores, tokens = scores[: row.top_k or None], tokens[: row.top_k or None]
    scaled = (scores.double() - scores.max()) / row.temperature
    if row.min_p:
        scaled.masked_fill_(scaled < math.log(row.min_p), -math.inf)
    if row.top_p < 1:
        cumulative = scaled.exp().cumsum(0)
        scaled[1:].masked_fill_(cumulative[:-1] >= row.top_p * cumulative[-1], -math.inf)
    winner = (scaled + gumbel_noise(row.seed, row.position, tokens)).argmax(0, keepdim=True)
    return tokens.gather(0, winner)[0]


def gumbel_noise(seed: int, position: int, tokens: Tensor) -> Tensor:
    """Each token's noise, in float64. Batching, chunking and preemption cannot change it."""
    stream = _mix(_mix(tokens.new_full((), _signed(seed))) + position)
    bits = _shift(_mix(stream + tokens * _signed(0x9E3779B97F4A7C15)), 32)
    uniform = (bits.double() + 0.5) / 2**32
    return -(-(-uniform).log1p()).log()


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's hash of 64 bits (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ _shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, places: int) -> Tensor:
    """Shift right as an unsigned number, for which torch has no arithmetic."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)
