"""transformers' rectangular batches as our packed ones. Sequence i has slot i."""

import functools

import attrs
import torch

from core.ops import Batch, Span


@functools.lru_cache(maxsize=16)  # Every layer of a forward pass asks for the same batch.
def rectangle(sequences: int, count: int, start: int, device: torch.device) -> Batch:
    return Batch.pack([Span(start=start, count=count, slot=i) for i in range(sequences)], device)


class Decodes:
    """Decode batches of every size, as views of one upload, so that a CUDA graph can hold them."""

    def __init__(self, most: int, start: int, device: torch.device) -> None:
        self._whole = rectangle(most, 1, start, device)
        self._views: dict[int, Batch] = {}

    def __getitem__(self, sequences: int) -> Batch:
        if sequences not in self._views:
            whole, names = self._whole, ("starts", "slots", "positions", "pages", "spans")
            leading = {name: getattr(whole, name)[:sequences] for name in names}
            offsets = whole.offsets[: sequences + 1]
            self._views[sequences] = attrs.evolve(
                whole, offsets=offsets, decodes=sequences, **leading
            )
        return self._views[sequences]
