"""An embedding table in host memory, from which the device gathers rows by itself.

The host takes no part in a lookup. So a step can still be captured in a graph, and be launched
before the host knows its tokens.
"""

import torch

from core.checkpoint.parameters import Read
from core.models.layers import Model


class HostEmbedding:
    def __init__(self, model: Model, read: Read, device: torch.device) -> None:
        """Load the table a band at a time, since the device has no room for all of it."""
        from core.cuda.pinned import Pinned  # It needs CUDA's bindings, which a Mac lacks.

        field = model.embedding.field
        self._memory = Pinned(field.nbytes, device, "the embedding table")
        bands = model.embedding_bands
        places = self._memory.bytes.split([band.nbytes for band in bands])
        for band, place in zip(bands, places, strict=True):
            place.view(field.dtype).view(band.field.shape).copy_(read(band))
        self.table = self._memory.mapped().view(field.dtype).view(field.shape)
        """It counts as a tensor of the device's, and is valid while this object lives."""
