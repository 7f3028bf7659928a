"""How a projection is stored, and which projections are stored how."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from core.checkpoint.parameters import Stored
from core.checkpoint.quantization.names import Modules

Spelling = Callable[[str, int, int], dict[str, Stored]]
"""(module, outputs, inputs) -> where a writer keeps each tensor of the weight record."""


@attrs.frozen(kw_only=True)
class Scheme:
    """Projections of equal schemes can be fused. The fields are those of a `MatrixRequest`."""

    format: str
    group_size: int | None = None
    zero_points: bool = False
    quantized_inputs: bool = False
    spell: Spelling = attrs.field(eq=False)

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: field.name != "spell")


DENSE = Scheme(
    format="dense",
    spell=lambda module, outputs, inputs: {"values": Stored(f"{module}.weight", (outputs, inputs))},
)


@attrs.frozen(kw_only=True)
class Quantization:
    default: Scheme = DENSE
    """For the linear layers that no list has."""

    targets: tuple[tuple[Modules, Scheme], ...] = ()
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
        return found

    def telling_experts(self, module: str, count: int) -> list[int]:
        """The experts whose schemes speak for all, as matching thousands of names is slow."""
        lists = [modules for modules, _ in self.targets] + ([self.ignored] if self.ignored else [])
        named = {expert for modules in lists for expert in modules.experts_named(module)}
        return sorted(expert for expert in {0, count - 1} | named if expert < count)


def kv_cache_note(kind: str) -> str:
    return f"the KV cache is not quantized, though the checkpoint suggests {kind}"
