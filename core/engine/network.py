"""A described model with its weights loaded, its backends built and its caches allocated."""

from torch import Tensor

from core.checkpoint.parameters import Read
from core.engine import vocabulary
from core.engine.blocks import Batches, BlockBuilder, Mix
from core.engine.cache.tensors import CacheTensors, layout_of
from core.errors import CLOSED, ArchfitError
from core.models.layers import Model
from core.selection.selection import Selection


class Network:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self._model, self._ranks = model, selection.ranks
        if model.shard.ranks > 1 and self._ranks is None:
            raise ArchfitError("a plan for several ranks runs only in core.LLM, on all of them")
        self.caches = CacheTensors(layout_of(selection, model), selection.device.torch_device)
        builder = BlockBuilder(
            selection,
            model,
            self.caches,
            lambda p: self._embedding if p is model.embedding else read(p),
        )
        self._scale, self.dtype = model.embedding_scale, model.dtype
        self.mixer_widths = builder.mixer_widths
        self.is_abandoned = False
        """Another thread sets it to end a forward pass, which on a CPU can take minutes."""

        try:
            # An untied head is the largest matrix to repack, so it is built while the device is
            # empty. The embedding is never repacked, so it comes last and repacking can use its
            # room.
            if not model.has_tied_head:
                self.head = builder.head()
                """Maps the residual stream to logits, final norm included."""
            self._blocks = [builder.block(block) for block in model.blocks]
            self._embedding: Tensor = read(model.embedding)
            if model.has_tied_head:
                self.head = builder.head()
        except BaseException:
            vars(self).clear()  # The traceback holds this object, and would keep its weights alive.
            raise

    def __call__(self, tokens: Tensor, batches: Batches) -> Tensor:
        """The residual stream after the last block."""
        return self.run(tokens, lambda mixer, *inputs: mixer.run(batches, *inputs))

    def run(self, tokens: Tensor, mix: Mix) -> Tensor:
        if self._ranks is None:
            x = self._embedding.index_select(0, tokens)
        else:
            x = vocabulary.embed(self._embedding, tokens, self._model, self._ranks)
        if self._scale != 1:
            x *= self._scale
        for block in self._blocks:
            if self.is_abandoned:
                raise ArchfitError(CLOSED)
            x = block(x, x, mix)
        return x
