"""Drafting with the checkpoint's own head for multi-token prediction (MTP).

The head has a KV cache, whose entry at position i is made of the model's hidden state there and
the token at i + 1. So it takes in every step once that step's tokens have been sampled. Its pages
are the model's, and are shared with them: where two prompts part at the very end of a page, one of
them drafts with one entry of the other's. That costs less than a prefix hit that stops short.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from core.engine.network import Network
from core.engine.scheduler import Step
from core.engine.upload import upload
from core.ops import Batch


class MtpDrafter:
    def __init__(self, model: Network, sequences: int, device: torch.device) -> None:
        assert model.draft_head
        self._model, self._network = model, model.draft_head
        shape = (sequences + 1, self._network.width)
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=device)
        """By sampler row: the model's hidden state before the sequence's newest token."""

        self._followed: list[int] = []
        self._followed_rows = upload([], device)
        """The sampler rows of the last step without drafts, which the next one seldom changes."""

    def prepare(self, step: Step) -> None:
        """All that it needs is on the device already."""

    def draft(self, newest: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        head, shortlist = self._model.head, self._model.shortlist
        tokens, hidden = [newest], self._hidden.index_select(0, rows)
        for decodes in batch.as_decodes(offset=-1)[:-1]:
            hidden = self._network(tokens[-1], hidden, decodes)
            tokens.append(shortlist(hidden) if shortlist else self.choose(head(hidden)))
        return torch.stack(tokens[1:], dim=1)

    def choose(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def absorb(
        self, sampled: Tensor, accepted: Tensor, hidden: Tensor, rows: Tensor, batch: Batch
    ) -> None:
        self._network.append(sampled.flatten(), hidden, batch)
        self._hidden[rows] = hidden[batch.offsets[:-1] + accepted]

    def follow(self, step: Step, sampled: Tensor, hidden: Tensor, batch: Batch) -> None:
        device, count = hidden.device, len(step.spans)
        if step.is_decode:
            following = F.pad(sampled, (0, len(hidden) - count)) if len(hidden) > count else sampled
            newest = hidden[:count]
        else:
            last_rows = [end - 1 for end in accumulate(span.count for span in step.spans)]
            following = upload(step.tokens(ahead=1), device)
            following[upload([last_rows[i] for i in step.sample_indices], device)] = sampled
            newest = hidden[upload(last_rows, device)]
        self._network.append(following, hidden, batch)
        if step.sampler_rows != self._followed:
            self._followed_rows = upload(step.sampler_rows, device)
            self._followed = step.sampler_rows
        self._hidden.index_copy_(0, self._followed_rows, newest)
