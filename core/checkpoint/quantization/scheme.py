"""How a projection is stored, and which projections are stored how."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from core.checkpoint.config import Config
from core.checkpoint.parameters import Extent, Slice, Stored, size_of, whole_of
from core.checkpoint.quantization.names import Modules
from core.errors import ArchfitError
from core.formats import Variant
from core.formats.registry import format_named

Spelling = Callable[[str, int, int], dict[str, Stored]]
"""(module, outputs, inputs) -> where a writer keeps each tensor of the weight record."""


@attrs.frozen(kw_only=True)
class Scheme:
    """A format with its settings, and the tensors in which a quantizer stores a projection.

    Projections of equal schemes can be fused. The fields that are compared go into the request.
    """

    format: str
    group_size: int | None = None
    zero_points: bool = False
    quantized_inputs: bool = False
    spell: Spelling = attrs.field(eq=False)
    outputs_per_word: int = attrs.field(default=1, eq=False)
    inputs_per_word: int = attrs.field(default=1, eq=False)
    """How many the file packs into one stored value. No rank gets a part of a word."""

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: bool(field.eq))

    @property
    def inputs_per_group(self) -> int:
        """A scale for a whole row is no group, since it serves any part of that row."""
        return format_named(self.format).input_block(Variant(group_size=self.group_size))

    def stored(self, tensor: str, module: str, outputs: Extent, inputs: Extent) -> Stored:
        """A slice of a projection is spelled as a smaller projection, which lies in the whole."""
        part = self.spell(module, size_of(outputs), size_of(inputs))[tensor]
        if isinstance(outputs, int) and isinstance(inputs, int):
            return part
        whole = self.spell(module, whole_of(outputs), whole_of(inputs))[tensor]
        return part.within(whole.shape, outputs if isinstance(outputs, Slice) else inputs)


DENSE = Scheme(
    format="dense",
    spell=lambda module, outputs, inputs: {"values": Stored(f"{module}.weight", (outputs, inputs))},
)


@attrs.frozen
class Unsupported:
    """A scheme that we lack. It may be that of a vision tower alone, which is never loaded."""

    reason: str


def if_supported(read: Callable[[Config], Scheme], settings: Config) -> Scheme | Unsupported:
    try:
        return read(settings)
    except ArchfitError as error:
        return Unsupported(str(error))


@attrs.frozen(kw_only=True)
class Quantization:
    default: Scheme | Unsupported = DENSE
    """The scheme of the linear layers that are in no list."""

    targets: tuple[tuple[Modules, Scheme | Unsupported], ...] = ()
    """The list that names a module most closely decides, and of equals the first."""

    ignored: Modules | None = None
    notes: tuple[str, ...] = ()

    def scheme_of(self, module: str, only_if_listed: bool = False) -> Scheme:
        """`only_if_listed` is for what writers leave alone without saying so, such as routers."""
        if self.ignored and self.ignored.closeness(module):
            return DENSE
        closest, found = 0, DENSE if only_if_listed else self.default
        for modules, scheme in self.targets:
            if (closeness := modules.closeness(module)) > closest:
                closest, found = closeness, scheme
        if isinstance(found, Unsupported):
            raise ArchfitError(f"{found.reason} (needed for {module})")
        return found

    def telling_experts(self, module: str, count: int) -> list[int]:
        """The experts whose schemes speak for all, as matching thousands of names is slow."""
        lists = [modules for modules, _ in self.targets] + ([self.ignored] if self.ignored else [])
        named = {expert for modules in lists for expert in modules.experts_named(module)}
        return sorted(expert for expert in {0, count - 1} | named if expert < count)


def kv_cache_note(kind: str) -> str:
    return f"the KV cache is not quantized, though the checkpoint suggests {kind}"
