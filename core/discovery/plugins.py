"""Loading plugins and calling their hooks, one plugin at a time so that a fault has an owner."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import attrs
from packaging.utils import canonicalize_name

from core.backend import API_VERSION
from core.checkpoint import QuantizationReader
from core.discovery import builtin
from core.discovery.offer import Offer
from core.errors import ArchfitError, summarize
from core.formats import WeightFormat, registry
from core.hookspecs import HOOKS, plugin_manager
from core.models import Family
from core.ops.table import OPERATIONS

GROUP = "archfit.backends"


@attrs.frozen
class Plugin:
    name: str
    origin: str
    """Its distribution, and where that is installed."""

    offers: tuple[Offer, ...] = ()
    formats: tuple[WeightFormat, ...] = ()
    readers: tuple[QuantizationReader, ...] = ()
    families: tuple[Family, ...] = ()
    error: str | None = None
    """Why it is broken. It then offers nothing."""

    @property
    def extensions(self) -> list[str]:
        """What it offers besides backends, in words."""
        kinds: dict[str, Sequence[Any]] = {
            "format": self.formats,
            "quantization reader": self.readers,
            "family": self.families,
        }
        return [f"{kind} {each.name}" for kind, found in kinds.items() for each in found]


def discover(only: str | None = None) -> list[Plugin]:
    """The built-in plugin, and then every installed one or `only` one, broken ones included."""
    installed: list[Plugin] = []
    for name, claims in sorted(_entry_points().items()):
        if only in (None, name):
            installed += _load(name, claims)
    installed = [_unless_in_conflict(plugin, installed) for plugin in installed]
    added = [each for plugin in installed for each in plugin.formats]
    registry.register(added)
    return [_collect(builtin.NAME, "built in", builtin.hooks(added)), *installed]


def families_of(plugins: Sequence[Plugin]) -> dict[str, Family]:
    """The families by name. An installed one replaces a built-in one, even if that is newer."""
    return {family.name: family for plugin in plugins for family in plugin.families}


def readers_of(plugins: Sequence[Plugin]) -> dict[str, QuantizationReader]:
    """The quantization readers by name. An installed one replaces a built-in one."""
    return {reader.name: reader for plugin in plugins for reader in plugin.readers}


def find_offers(backend: str) -> list[Offer]:
    """The offers called "plugin.variant", of which each operation can have one."""
    name = backend.rpartition(".")[0]
    plugins = discover(only=None if name == builtin.NAME else name)
    offers = [offer for plugin in plugins for offer in plugin.offers if offer.name == backend]
    if not offers:
        raise not_found(f"there is no backend {backend!r}", discover())
    if not all(registry.is_known(each) for offer in offers for each in offer.backend.formats):
        discover()  # another plugin may bring the format
    return offers


def not_found(problem: str, plugins: Sequence[Plugin]) -> ArchfitError:
    def holdings(plugin: Plugin) -> str:
        offers = [f"{offer.name} ({offer.op})" for offer in plugin.offers]
        return ", ".join(offers or plugin.extensions) or f"broken: {plugin.error}"

    lines = [f"  {plugin.name} ({plugin.origin}): {holdings(plugin)}" for plugin in plugins]
    return ArchfitError("\n".join([f"{problem}. These plugins were found:", *lines]))


def _entry_points() -> dict[str, list[tuple[str, metadata.EntryPoint]]]:
    """The group's entry points by name, each with its origin.

    `metadata.entry_points` reads only a distribution's first copy on sys.path, so a stale
    egg-info could hide a plugin. Here every copy counts, but none twice.
    """
    claims: dict[str, dict[str, tuple[str, metadata.EntryPoint]]] = defaultdict(dict)
    for distribution in metadata.distributions():
        try:
            for entry in distribution.entry_points.select(group=GROUP):
                project, version = (distribution.metadata[key] for key in ("Name", "Version"))
                origin = f"{project} {version} in {distribution.locate_file('')}"
                claims[entry.name].setdefault(canonicalize_name(str(project)), (origin, entry))
        except (OSError, ValueError, TypeError, KeyError):  # damaged metadata names no plugin
            continue
    return {name: list(projects.values()) for name, projects in claims.items()}


def _load(name: str, claims: Sequence[tuple[str, metadata.EntryPoint]]) -> list[Plugin]:
    """A plugin for each distribution that claims the name."""
    rivals = [origin for origin, _ in claims] + ["the built-in plugin"] * (name == builtin.NAME)
    if len(rivals) > 1:  # picking one would make the plan depend on the order of sys.path
        error = f"duplicate name, claimed by {' and '.join(rivals)}"
        return [Plugin(name, origin, error=error) for origin, _ in claims]
    ((origin, entry_point),) = claims
    try:
        return [_collect(name, origin, entry_point.load(), entry_point)]
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a plugin may even call sys.exit()
        text = str(error) if isinstance(error, ArchfitError) else summarize(error)
        return [Plugin(name, origin, error=text)]


def _collect(
    name: str, origin: str, module: object, entry_point: metadata.EntryPoint | None = None
) -> Plugin:
    if (version := getattr(module, "ARCHFIT_API", None)) != API_VERSION:
        raise ArchfitError(
            f"its ARCHFIT_API is {version!r}, but this archfit has plugin API version {API_VERSION}"
        )
    manager = plugin_manager()
    manager.register(module, name)
    manager.check_pending()
    found = {hook: _checked(hook, getattr(manager.hook, hook)()) for hook in HOOKS}
    if not any(found.values()):
        raise ArchfitError(
            "it offers no backend, format, reader or family; "
            "are its hooks marked with @core.hookimpl?"
        )
    offers = tuple(
        Offer(name, spec.name, backend, entry_point)
        for spec in OPERATIONS.values()
        for backend in found[spec.hook]
    )
    for offer in offers:
        if offer.backend.tactics and not OPERATIONS[offer.op].tunable:
            tunable = " and ".join(spec.name for spec in OPERATIONS.values() if spec.tunable)
            raise ArchfitError(
                f"its {offer.op} backend {offer.backend.name!r} has tactics, "
                f"which are only for {tunable}"
            )
    return Plugin(
        name,
        origin,
        offers,
        formats=found["weight_formats"],
        readers=found["quantization_readers"],
        families=found["model_families"],
    )


def _checked(hook: str, results: list[Any]) -> tuple[Any, ...]:
    """The objects that a hook returned, either alone or in an iterable."""
    kind: Any = HOOKS[hook]
    found: dict[str, Any] = {}
    for result in results:
        for each in [result] if isinstance(result, kind) else result:
            if not isinstance(each, kind):
                raise ArchfitError(f"its {hook} hook gave {each!r}, not a {_public_name(kind)}")
            if each.name in found:
                raise ArchfitError(f"its {hook} hook gave the duplicate name {each.name!r}")
            found[each.name] = each
    return tuple(found.values())


def _public_name(kind: type) -> str:
    package = ".".join(kind.__module__.split(".")[:2]).removesuffix(".backend")
    return f"{package}.{kind.__name__}"


def _unless_in_conflict(plugin: Plugin, installed: Sequence[Plugin]) -> Plugin:
    """Mark a plugin as broken if another offers a format, reader or family of the same name.

    A built-in format cannot be replaced either, because kernels rely on its layout.
    """
    owners = {f"format {each.name}": "the built-in plugin" for each in registry.BUILT_IN}
    for other in installed:
        if other is not plugin:
            owners |= dict.fromkeys(other.extensions, f"the plugin {other.name}")
    for claim in plugin.extensions:
        if claim in owners:
            error = f"duplicate {claim}, which {owners[claim]} offers too"
            return Plugin(plugin.name, plugin.origin, error=error)
    return plugin
