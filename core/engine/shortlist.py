"""The likeliest token by the output head, found while reading about a quarter of its bytes."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from core.ranks import Ranks

_CANDIDATES = 64


class ShortlistHead:
    """A 4-bit copy of the whole head names some candidates, and their exact rows decide.

    The copy's own favourite is often not the head's, but that is nearly always among its best few.
    """

    def __init__(
        self, copy: Callable[[Tensor], Tensor], rows: Tensor, first: int, ranks: Ranks | None
    ) -> None:
        """`rows` are this rank's of the head, which begin with the token `first`."""
        self._copy, self._rows, self._first, self._ranks = copy, rows, first, ranks
        self._residues = torch.arange(min(_CANDIDATES, len(rows)), device=rows.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        candidates = self._candidates(self._copy(hidden))
        exact = F.embedding(candidates, self._rows) @ hidden[:, :, None]
        scores, places = exact.max(1)
        tokens = candidates.gather(1, places)[:, 0]
        if self._ranks is None:
            return tokens
        winners = self._ranks.all_gather(scores[:, 0]).argmax(0, keepdim=True)
        return self._ranks.all_gather(tokens + self._first).gather(0, winners)[0]

    def _candidates(self, logits: Tensor) -> Tensor:
        """The best token of each residue class. That takes one pass, where a top-k takes several.

        Neighbouring ids, such as the commonest words of a language, fall into different classes.
        """
        classes = len(self._residues)
        if ragged := -logits.shape[1] % classes:
            logits = F.pad(logits, (0, ragged), value=-math.inf)
        return self._residues.add(logits.unflatten(1, (-1, classes)).argmax(1), alpha=classes)
