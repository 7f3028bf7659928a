"""Handing the user's options to the backends that declare them."""

import contextlib
from collections.abc import Mapping, Sequence

import attrs

from core.backend import Option, OptionValue
from core.device import Device
from core.errors import ArchfitError
from core.selection.discovery import Plugin, not_found

Options = Mapping[str, Mapping[str, OptionValue]]
"""Plugin -> option -> value."""


def configure(plugins: Sequence[Plugin], options: Options | None, device: Device) -> list[Plugin]:
    """The plugins with their options set. A value must suit at least one of their backends."""
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(values, Mapping) for values in options.values()
    ):
        raise ArchfitError(f'options must be like {{"plugin": {{"name": value}}}}, not {options!r}')
    for name in options:
        if not any(plugin.name == name and plugin.offers for plugin in plugins):
            raise not_found(f"cannot set options of {name!r}", plugins)
    return [_configure(p, options[p.name], device) if p.name in options else p for p in plugins]


def _configure(plugin: Plugin, values: Mapping[str, OptionValue], device: Device) -> Plugin:
    declared = [item for offer in plugin.offers for item in offer.backend.options.items()]
    for name, value in values.items():
        if name not in dict(declared):
            known = ", ".join(dict(declared)) or "none"
            raise ArchfitError(f"{plugin.name} has no option {name!r}; it has {known}")
        choices: list[OptionValue] = []
        for option in (option for key, option in declared if key == name):
            with contextlib.suppress(Exception):  # which becomes a reason against its backend
                choices += option.on(device)
        Option(choices).pick(f"{plugin.name}.{name}", value, device)
    offers = (attrs.evolve(offer, chosen=tuple(values.items())) for offer in plugin.offers)
    return attrs.evolve(plugin, offers=tuple(offers))
