"""The running sequences' tokens on the device, which penalties and n-gram lookup read."""

from collections.abc import Iterable

import torch

from core.engine.sequence import Sequence
from core.engine.upload import upload


class Histories:
    def __init__(self, sequences: int, max_context: int, device: torch.device) -> None:
        self.tokens = torch.empty(sequences + 1, max_context, dtype=torch.int32, device=device)
        """By sampler row. The last is for padding. Past a sequence's end, a row means nothing."""

        self._uploaded: dict[int, tuple[Sequence, int]] = {}
        """Whose tokens a row holds, and how many."""

    def update(self, owners: Iterable[tuple[Sequence, int, list[int]]]) -> None:
        """Upload what each sequence's sampler row lacks, and then some drafts behind that."""
        places: list[int] = []
        tokens: list[int] = []
        for sequence, sampler_row, drafts in owners:
            owner, count = self._uploaded.get(sampler_row, (None, 0))
            held = count if owner is sequence else 0
            new, first = sequence.tokens[held:] + drafts, sampler_row * self.tokens.shape[1] + held
            places += range(first, first + len(new))
            tokens += new
            self._uploaded[sampler_row] = sequence, len(sequence.tokens)
        if places:
            both = upload(places + tokens, self.tokens.device).view(2, -1)
            self.tokens.view(-1)[both[0]] = both[1].int()
