"""Drafting by lookup: find where the sequence's last tokens were before, and copy what followed."""

import torch
from torch import Tensor

from core.engine.histories import Histories
from core.engine.scheduler import Step
from core.ops import Batch

_LONGEST_MATCH = 5


class NgramDrafter:
    def __init__(self, histories: Histories, page_size: int) -> None:
        self._histories, self._page_size = histories, page_size
        tokens = histories.tokens
        self._places = torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device)

    def prepare(self, step: Step) -> None:
        rows = zip(step.sequences, step.sampler_rows, strict=True)
        self._histories.update((sequence, row, []) for sequence, row in rows)

    def draft(self, newest: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        """The longest match wins, and then the latest. With none, the newest token is repeated."""
        ends = batch.starts.long()[:, None]
        self._histories.tokens[rows[:, None], ends] = newest.int()[:, None]
        # No sequence reaches beyond its pages. In a graph, their table holds a whole context.
        width = min(len(self._places), batch.pages.shape[1] * self._page_size)
        tokens, places = self._histories.tokens[:, :width][rows], self._places[:width]

        suffix = tokens.gather(1, (ends - self._places[:_LONGEST_MATCH]).clamp_(min=0))
        is_matching = places < ends
        length = is_matching.to(torch.uint8)
        for back, token in enumerate(suffix.split(1, dim=1)[:width]):
            is_matching[:, back:] &= tokens[:, : width - back] == token
            length[:, back:] += is_matching[:, back:]
        source = places.add(length, alpha=width).amax(1, keepdim=True) % width + 1

        # A copy that reaches the newest token goes on with its own drafts, and so repeats.
        period = (ends + 1 - source).clamp_(min=1)
        steps = self._places[: batch.draft_rows - 1]
        return tokens.gather(1, (source + steps % period).minimum(ends)).long()

    def absorb(
        self, sampled: Tensor, accepted: Tensor, hidden: Tensor, rows: Tensor, batch: Batch
    ) -> None:
        """The next step is launched before the host has these tokens."""
        places = batch.positions.view_as(sampled) + 1
        self._histories.tokens[rows[:, None], places] = sampled.int()

    def follow(self, step: Step, sampled: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Nothing is done, since `prepare` catches up once drafts are wanted again."""
