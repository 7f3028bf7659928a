"""How a draft head is quantized. Configs are no guide to it, as their lists often overlook it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Self

import attrs

from core.checkpoint.header import FLOATS, Entry
from core.checkpoint.quantization.scheme import DENSE, Quantization, Scheme
from core.errors import ArchfitError


@attrs.frozen(kw_only=True)
class DraftQuantization(Quantization):
    """Gives each of the head's projections the scheme of the checkpoint that it is stored in."""

    model: Quantization
    entries: Mapping[str, Entry] | None
    """The head's stored tensors. Without them, it is dense unless the config singles it out."""

    @classmethod
    def of(cls, model: Quantization, entries: Mapping[str, Entry] | None) -> Self:
        is_calibrated = any(name.endswith(("k_scale", "kv_scale")) for name in entries or ())
        return cls(model=model, entries=entries, kv_cache=model.kv_cache if is_calibrated else None)

    def scheme_of(self, module: str, only_if_listed: bool = False) -> Scheme:
        if self.entries is None:
            return self.model.scheme_of(module) if self._is_singled_out(module) else DENSE
        if not _looks_quantized(module, self.entries):
            return DENSE
        schemes = [scheme for scheme in self._candidates(module) if scheme != DENSE]
        stored = (scheme for scheme in schemes if scheme.is_stored(module, self.entries))
        # If none is stored, the likeliest is taken, so that the error names what that one lacks.
        return next(stored, schemes[0] if schemes else DENSE)

    def _is_singled_out(self, module: str) -> bool:
        """Whether a list means this module, and not the model's own layer of the same name."""
        namesake = module.partition(".")[2]
        lists = (modules for modules, _ in self.model.targets)
        return any(each.closeness(module) > each.closeness(namesake) for each in lists)

    def _candidates(self, module: str) -> Iterator[Scheme]:
        """The scheme that the config gives the module, and then all of the config's others."""
        with contextlib.suppress(ArchfitError):
            yield self.model.scheme_of(module)
        others = (self.model.default, *(scheme for _, scheme in self.model.targets))
        yield from (scheme for scheme in others if isinstance(scheme, Scheme))


def _looks_quantized(module: str, entries: Mapping[str, Entry]) -> bool:
    """Whether it has a tensor of no plain float. An expert may lie in its layer's stacks."""
    if weight := entries.get(f"{module}.weight"):
        return weight.dtype not in FLOATS
    layer, experts, _ = module.partition(".experts.")
    prefix = layer + experts if experts else f"{module}."
    return any(name.startswith(prefix) and e.dtype not in FLOATS for name, e in entries.items())
