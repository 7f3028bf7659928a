"""Handing the user's options and tuning mode to the backends."""

import contextlib
from collections.abc import Mapping, Sequence

import attrs

from core.backend import Option, OptionValue
from core.device import Device
from core.device.cap import cap_from_now
from core.discovery.plugins import Plugin, not_found
from core.errors import ArchfitError
from core.tuning.planner import MODES

Options = Mapping[str, Mapping[str, OptionValue]]
"""Plugin -> option -> value."""


def configure(
    plugins: Sequence[Plugin],
    options: Options | None,
    tuning: str,
    device: Device,
    limit: int | None,
) -> list[Plugin]:
    if tuning not in MODES:
        raise ArchfitError(f"tuning must be one of {', '.join(MODES)}, not {tuning!r}")
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(values, Mapping) for values in options.values()
    ):
        raise ArchfitError(f'options must be like {{"plugin": {{"name": value}}}}, not {options!r}')
    working = {plugin.name: plugin for plugin in plugins if not plugin.error}
    for name, values in options.items():
        if name not in working:
            raise not_found(f"cannot set options of {name!r}", plugins)
        _check(working[name], values, device)

    cap = cap_from_now(device, limit)

    def configured(plugin: Plugin) -> Plugin:
        chosen = tuple(options.get(plugin.name, {}).items())
        offers = (attrs.evolve(o, chosen=chosen, tuning=tuning, cap=cap) for o in plugin.offers)
        return attrs.evolve(plugin, offers=tuple(offers))

    return list(map(configured, plugins))


def _check(plugin: Plugin, values: Mapping[str, OptionValue], device: Device) -> None:
    """Refuse an option's value unless one of the plugin's backends takes it.

    The backends that do not take it are rejected later, during selection.
    """
    declared = [item for offer in plugin.offers for item in offer.backend.options.items()]
    for name, value in values.items():
        if name not in dict(declared):
            known = ", ".join(dict(declared)) or "none"
            raise ArchfitError(f"{plugin.name} has no option {name!r}; it has {known}")
        choices: list[OptionValue] = []
        for option in (option for key, option in declared if key == name):
            # Selection reports this as a reason against the backend.
            with contextlib.suppress(Exception, SystemExit):
                choices += option.on(device)
        Option(choices).pick(f"{plugin.name}.{name}", value, device)
