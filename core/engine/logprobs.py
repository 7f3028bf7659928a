"""Log-probabilities of the model's own distribution, before any mask, bias or penalty."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

Logprobs = dict[int, float]
"""For one position: its likeliest tokens in order, and then its own if that is not among them."""


class LogprobsCopy(NamedTuple):
    """The logprobs of some rows on their way to the host. A row's own token is its last column."""

    tokens: Tensor
    values: Tensor

    @classmethod
    def start(cls, logits: Tensor, chosen: Tensor, likeliest: int) -> Self:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        tokens = torch.cat([logprobs.topk(likeliest).indices, chosen[:, None]], dim=1)
        return cls(*(x.to("cpu", non_blocking=True) for x in (tokens, logprobs.gather(1, tokens))))

    def read(self, row: int, likeliest: int) -> Logprobs:
        """Call it once the device has finished the copy."""
        pairs = list(zip(self.tokens[row].tolist(), self.values[row].tolist(), strict=True))
        return dict([*pairs[:likeliest], pairs[-1]])
