"""Which part of a layer one rank of several holds. Every rank's parts have the same sizes."""

from itertools import accumulate

import attrs

from core.checkpoint.parameters import Extent, Slice, size_of
from core.checkpoint.quantization.scheme import Scheme
from core.errors import ArchfitError, blaming

# A multiple of 8 tokens fills whole words of packed outputs, and aligns logits to 16 bytes.
_VOCABULARY_GRAIN = 8


class SplitError(ArchfitError):
    """The layer is sound, but cannot be split among this many ranks."""


@attrs.frozen
class Shard:
    rank: int = 0
    ranks: int = 1

    def split(self, layer: str, count: int, what: str, width: int = 1) -> Extent:
        """This rank's equal share of `count` items, each of which is `width` wide."""
        if self.ranks == 1:
            return count * width
        if count % self.ranks:
            raise SplitError(f"{layer} has {count} {what}")
        size = count // self.ranks * width
        return Slice(self.rank * size, size, count * width)

    def split_or_replicate(self, layer: str, count: int, what: str, width: int = 1) -> Extent:
        """Split KV heads. If there are fewer than ranks, neighbouring ranks replicate one head."""
        if count >= self.ranks or self.ranks % count:
            return self.split(layer, count, what, width)
        return Slice(self.rank * count // self.ranks * width, width, count * width)

    def tokens_held(self, vocabulary: int) -> Extent:
        """This rank's rows of the embedding and the head.

        If the vocabulary does not divide evenly, the last rank overlaps its neighbour.
        """
        if self.ranks == 1:
            return vocabulary
        size = self._tokens_each(vocabulary)
        return Slice(min(self.rank * size, vocabulary - size), size, vocabulary)

    def tokens_served(self, vocabulary: int) -> tuple[range, slice]:
        """The tokens that this rank alone serves, and their place among those that it holds."""
        size = self._tokens_each(vocabulary)
        tokens = range(vocabulary)[self.rank * size : (self.rank + 1) * size]
        return tokens, slice(size - len(tokens), size)

    def _tokens_each(self, vocabulary: int) -> int:
        grains = -(-vocabulary // (self.ranks * _VOCABULARY_GRAIN))
        return min(vocabulary, grains * _VOCABULARY_GRAIN)


def end_to_end(*extents: Extent) -> list[Extent]:
    """Turn slices of consecutive sections into slices of the tensor that stores them all."""
    slices = [extent for extent in extents if isinstance(extent, Slice)]
    if not slices:
        return [sum(extent for extent in extents if isinstance(extent, int))]
    *firsts, whole = accumulate((part.whole for part in slices), initial=0)
    return [Slice(at + s.start, s.size, whole) for at, s in zip(firsts, slices, strict=True)]


def require_clean_cuts(layer: str, scheme: Scheme, outputs: Extent, inputs: Extent) -> None:
    """No group that shares a scale, and no word of packed values, may belong to two ranks."""
    cuts = (
        (outputs, scheme.outputs_per_word, "outputs", "words"),
        (inputs, scheme.inputs_per_group, "inputs", "groups"),
        (inputs, scheme.inputs_per_word, "inputs", "words"),
    )
    for extent, grain, what, units in cuts:
        if isinstance(extent, Slice) and (extent.size % grain or extent.whole % grain):
            raise SplitError(
                f"{layer} has {extent.whole} {what} in {scheme.format} {units} of {grain}, "
                f"and a rank would get {extent.size}"
            )
    if isinstance(outputs, Slice) or isinstance(inputs, Slice):
        with blaming(f"the quantization reader's spelling of {layer}"):
            tensor = scheme.unsliceable(layer, outputs, inputs)
        if tensor:
            shape = f"{size_of(outputs)} x {size_of(inputs)}"
            raise SplitError(f"{tensor} is stored so that a rank's {shape} is no slice of it")
