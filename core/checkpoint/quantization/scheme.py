"""How a projection is stored, and which projections are stored how."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.header import DTYPES, Entry
from core.checkpoint.parameters import Extent, Slice, Stored, range_of, size_of, whole_of
from core.checkpoint.quantization.kv_cache import KVScheme
from core.checkpoint.quantization.names import Modules
from core.errors import ArchfitError
from core.formats import Field, Variant
from core.formats.registry import format_named

_PROBE = 4096  # more than any block of rows or columns that share a stored value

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
    dynamic_inputs: bool = False
    spell: Spelling = attrs.field(eq=False)
    implied: Callable[[str, int, int], list[Stored]] = attrs.field(default=lambda *_: [], eq=False)
    """Like `spell`, for optional tensors that the config makes redundant. Each has a `rule`."""

    source: str = attrs.field(default="", eq=False)
    """The settings that it was read from, for errors about a tensor that contradicts them."""

    outputs_per_word: int = attrs.field(default=1, eq=False)
    inputs_per_word: int = attrs.field(default=1, eq=False)
    """How many values the file packs into one word. A word is never split between ranks."""

    is_stacked: bool = attrs.field(default=False, eq=False)
    """Whether it spells one expert of a tensor that stacks them all, as gpt-oss's do."""

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: bool(field.eq))

    def keywords_for(self, inputs: Extent) -> dict[str, Any]:
        """The keywords of the request of a rank that has those inputs."""
        if isinstance(inputs, Slice) and format_named(self.format).takes("input_slices"):
            return self.keywords | {"input_slices": inputs.whole // inputs.size}
        return self.keywords

    @functools.cached_property
    def is_fusable(self) -> bool:
        """Whether its projections can share a GEMM. Each may have an order of its own, for one."""
        return not any(field.per_projection for field in self._fields(1, _PROBE).values())

    @property
    def inputs_per_group(self) -> int:
        """The inputs that must stay on one rank. A scale for a whole row does not restrict them."""
        return format_named(self.format).input_block(Variant(group_size=self.group_size))

    def unsliceable(self, module: str, outputs: Extent, inputs: Extent) -> str | None:
        """Name a stored tensor that has no plain slice for a rank's outputs or inputs, if any.

        A slice is plain if one axis grows in proportion to the side that is split, and not with
        the other side. A much larger matrix shows it if that axis is rounded to whole blocks.
        """
        n, k, by_outputs = size_of(outputs), size_of(inputs), isinstance(outputs, Slice)
        grown = [(n * _PROBE, k), (n, k * _PROBE)]
        sizes = [(n, k), *(grown if by_outputs else reversed(grown))]
        part, along, across = (self.spell(module, *size) for size in sizes)
        for tensor in self._fields(n, k):
            if part[tensor].cut:
                continue
            shapes = zip(*(each[tensor].shape for each in (part, along, across)), strict=True)
            axes = [(size, *others) for size, *others in shapes if others[0] != size]
            if len(axes) > 1 or any(axis != (axis[0], axis[0] * _PROBE, axis[0]) for axis in axes):
                return part[tensor].name
        return None

    def stored(self, tensor: str, module: str, outputs: Extent, inputs: Extent) -> Stored:
        """Locate one tensor of a projection, or a rank's slice of it, in the checkpoint.

        A slice is spelled as a smaller projection, and then placed within the whole one.
        """
        whole = self.spell(module, whole_of(outputs), whole_of(inputs))[tensor]
        if whole.cut:
            return attrs.evolve(whole, convert=whole.cut(range_of(outputs), range_of(inputs)))
        if isinstance(outputs, int) and isinstance(inputs, int):
            return whole
        part = self.spell(module, size_of(outputs), size_of(inputs))[tensor]
        return part.within(whole.shape, outputs if isinstance(outputs, Slice) else inputs)

    def is_stored(self, module: str, entries: Mapping[str, Entry]) -> bool:
        """Whether the module has this scheme's tensors, going by their names and dtypes."""
        spelled = self.spell(module, _PROBE, _PROBE)

        def is_there(stored: Stored) -> bool:
            entry = entries.get(stored.as_stored(entries.__contains__).name)
            dtypes = (stored.dtype, *stored.other_dtypes)
            return entry is not None and (not stored.dtype or DTYPES.get(entry.dtype) in dtypes)

        return all(is_there(spelled[tensor]) for tensor in self._fields(_PROBE, _PROBE))

    def _fields(self, outputs: int, inputs: int) -> dict[str, Field]:
        variant = Variant(**{key: value for key, value in self.keywords.items() if key != "format"})
        return format_named(self.format).fields(outputs, inputs, torch.float16, variant)


DENSE = Scheme(
    format="dense",
    spell=lambda module, outputs, inputs: {"values": Stored(f"{module}.weight", (outputs, inputs))},
)


@attrs.frozen
class Unsupported:
    """A scheme that we cannot read.

    It is an error only once a layer needs it, since it may belong to a vision tower, which is never
    loaded.
    """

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
    """Lists of modules with their schemes. The closest match wins, and in a tie the first."""

    ignored: Modules | None = None
    is_quantized: Callable[[str], bool] | None = None
    """Decides it for every module that is not ignored, where lists cannot say it."""

    kv_cache: KVScheme | None = None
    notes: tuple[str, ...] = ()
    origin: str = ""
    """Where the settings are. Core fills it in, for errors about a module that they leave dense."""

    def scheme_of(self, module: str, only_if_listed: bool = False) -> Scheme:
        """Return a module's scheme.

        With `only_if_listed`, the default scheme does not apply. That is for modules such as
        routers, which writers leave unquantized without saying so.
        """
        found = self._closest(module, only_if_listed)
        if isinstance(found, Unsupported):
            raise ArchfitError(f"{found.reason} (needed for {module})")
        if found is DENSE and self.origin:
            return attrs.evolve(DENSE, source=f"{self.origin} leaves that module unquantized")
        return found

    def _closest(self, module: str, only_if_listed: bool) -> Scheme | Unsupported:
        if self.ignored and self.ignored.closeness(module):
            return DENSE
        if self.is_quantized and not self.is_quantized(module):
            return DENSE
        closest, found = 0, DENSE if only_if_listed and not self.is_quantized else self.default
        for modules, scheme in self.targets:
            if (closeness := modules.closeness(module)) > closest:
                closest, found = closeness, scheme
        return found

    def representative_experts(self, module: str, count: int) -> list[int]:
        """The experts whose schemes are checked: the first, the last, and any that a list names.

        They stand for all the others, as matching thousands of names would be slow.
        """
        lists = [modules for modules, _ in self.targets] + ([self.ignored] if self.ignored else [])
        named = {expert for modules in lists for expert in modules.experts_named(module)}
        return sorted(expert for expert in {0, count - 1} | named if expert < count)
