"""Finding plugins and collecting their backends, one at a time so that faults have owners."""

import contextlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import attrs
import pluggy
from packaging.utils import canonicalize_name
from stevedore import ExtensionManager

from core import hookspecs
from core.backend import API_VERSION, Backend, OptionValue
from core.device import Device
from core.device.cap import Cap
from core.errors import ArchfitError, summarize
from core.ops import Request
from core.selection import installed, reference
from core.selection.judge import as_served
from core.selection.toolchain import installed_version
from core.tuning.dispatch import DISPATCHERS
from core.tuning.planner import UNTIMED, Planner
from core.tuning.tunable import Tunable

GROUP = "archfit.backends"


@attrs.frozen
class Offer:
    plugin: str
    op: str
    backend: Backend
    entry_point: metadata.EntryPoint | None
    """None for a built-in one."""

    chosen: tuple[tuple[str, OptionValue], ...] = ()
    """The options that the user set for its plugin."""

    tuning: str = UNTIMED
    cap: Cap = attrs.field(default=contextlib.nullcontext, eq=False, repr=False)
    """Holds its tuning to the user's `memory_limit`."""

    _planners: dict[Device, Planner] = attrs.field(factory=dict, init=False, eq=False, repr=False)

    @property
    def name(self) -> str:
        return f"{self.plugin}.{self.backend.name}"

    def options(self, device: Device) -> dict[str, OptionValue]:
        chosen, declared = dict(self.chosen), self.backend.options.items()
        return {name: option.pick(name, chosen.get(name), device) for name, option in declared}

    def build(self, request: Request, weights: Any, device: Device) -> Any:
        """Imports the kernels."""
        built = self._call_build(request, weights, device)
        if self.backend.tactics is None:
            return built
        return DISPATCHERS[self.op](request, built, self.planner(device))

    def weight_bytes(self, request: Request, device: Device) -> int | None:
        """None if what it keeps is the size of the records."""
        declared = self.backend.weight_bytes
        if declared is None or request.weight_format is None:
            return None
        return int(declared(as_served(self.backend, request), device, **self.options(device)))

    def planner(self, device: Device) -> Planner:
        """The same one for all the layers that it builds."""
        if device not in self._planners:
            self._planners.setdefault(device, Planner(self.tunable(device), self.tuning, self.cap))
        return self._planners[device]

    def tunable(self, device: Device) -> Tunable:
        backend = self.backend
        assert backend.tactics
        return Tunable(
            name=self.name,
            op=self.op,
            tactics=backend.tactics,
            device=device,
            options=self.options(device),
            quantizes_inputs=backend.quantizes_inputs,
            capturable=backend.capturable,
            max_rows=backend.max_rows,
            pack=lambda request, weights: self._call_build(request, weights, device),
            version_of=installed_version,
        )

    def _call_build(self, request: Request, weights: Any, device: Device) -> Any:
        build = self.backend.build
        builder = pkgutil.resolve_name(build) if isinstance(build, str) else build
        return builder(request, weights, device, **self.options(device))


@attrs.frozen
class Plugin:
    name: str
    origin: str
    """Its distribution, and where that is installed."""

    offers: tuple[Offer, ...] = ()
    error: str | None = None
    """Why it offers nothing."""


def discover(only: str | None = None) -> list[Plugin]:
    """The built-in plugin and every installed one or `only` one, broken ones included."""
    manager = _Manager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    plugins = [Plugin(reference.NAME, "built in", _collect(manager, reference.NAME, reference))]
    for name, claims in sorted(_entry_points().items()):
        if only not in (None, name):
            continue
        origins = [origin for origin, _ in claims]
        if name == reference.NAME:
            origins.append("the built-in plugin")
        for origin, entry_point in claims:
            try:
                if len(origins) > 1:  # picking one would make the plan depend on sys.path's order
                    raise ArchfitError(f"duplicate name, claimed by {' and '.join(origins)}")
                offers = _collect(manager, name, _Importer(entry_point).module, entry_point)
                plugins.append(Plugin(name, origin, offers))
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a plugin may even call sys.exit()
                text = str(error) if isinstance(error, ArchfitError) else summarize(error)
                plugins.append(Plugin(name, origin, error=text))
    return plugins


def find_offers(backend: str) -> list[Offer]:
    """Those called "plugin.variant", of which each operation can have one."""
    plugins = discover(only=backend.rpartition(".")[0])
    if offers := [offer for plugin in plugins for offer in plugin.offers if offer.name == backend]:
        return offers
    raise not_found(f"there is no backend {backend!r}", discover())


def not_found(problem: str, plugins: Sequence[Plugin]) -> ArchfitError:
    def holdings(plugin: Plugin) -> str:
        offers = ", ".join(f"{offer.name} ({offer.op})" for offer in plugin.offers)
        return offers or f"broken: {plugin.error}"

    lines = [f"  {plugin.name} ({plugin.origin}): {holdings(plugin)}" for plugin in plugins]
    return ArchfitError("\n".join([f"{problem}. These plugins were found:", *lines]))


def _entry_points() -> dict[str, list[tuple[str, metadata.EntryPoint]]]:
    """By name, with their origins.

    `metadata.entry_points` reads only a distribution's first copy on sys.path, so a stale
    egg-info could hide a plugin. Here every copy counts, but none twice.
    """
    claims: dict[str, dict[str, tuple[str, metadata.EntryPoint]]] = defaultdict(dict)
    for distribution in installed.declaring(GROUP):
        try:
            entry_points = distribution.entry_points.select(group=GROUP)
            project, version = installed.name_and_version(distribution)
        except (ValueError, TypeError, KeyError):  # damaged metadata names no plugin to blame
            continue
        origin = f"{project} {version} in {distribution.locate_file('')}"
        for entry in entry_points:
            claims[entry.name].setdefault(canonicalize_name(str(project)), (origin, entry))
    return {name: list(projects.values()) for name, projects in claims.items()}


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """Most of a module's names are no functions, which pluggy is slow to find out."""
        if inspect.ismodule(plugin) and not inspect.isroutine(vars(plugin).get(name)):
            return None
        return super().parse_hookimpl_opts(plugin, name)


class _Importer(ExtensionManager[Any]):
    """Imports one entry point, past stevedore's caches, which can miss a reinstall."""

    def __init__(self, entry_point: metadata.EntryPoint) -> None:
        def reraise(_manager: object, _entry_point: object, error: BaseException) -> None:
            raise error

        self._entry_point = entry_point
        super().__init__(GROUP, on_load_failure_callback=reraise)
        self.module = self.extensions[0].plugin

    def list_entry_points(self) -> list[metadata.EntryPoint]:
        return [self._entry_point]


def _collect(
    manager: pluggy.PluginManager,
    name: str,
    module: object,
    entry_point: metadata.EntryPoint | None = None,
) -> tuple[Offer, ...]:
    if (version := getattr(module, "ARCHFIT_API", None)) != API_VERSION:
        raise ArchfitError(
            f"its ARCHFIT_API is {version!r}, but this archfit has plugin API version {API_VERSION}"
        )
    try:
        manager.register(module, name)
        manager.check_pending()
        hooks = {op: getattr(manager.hook, f"{op}_backends") for op in hookspecs.OPS}
        results: dict[str, list[Any]] = {
            op: hook() if hook.get_hookimpls() else [] for op, hook in hooks.items()
        }
    finally:  # so that the next one is alone too, even if a failure left this half registered
        manager.unregister(name=name)

    offers: dict[tuple[str, str], Offer] = {}
    for op in hookspecs.OPS:
        for result in results[op]:
            for backend in [result] if isinstance(result, Backend) else result:
                if not isinstance(backend, Backend):
                    raise ArchfitError(
                        f"its {op}_backends hook gave {backend!r}, not a core.Backend"
                    )
                if (op, backend.name) in offers:
                    raise ArchfitError(
                        f"its {op}_backends hook gave the duplicate name {backend.name!r}"
                    )
                if backend.tactics and op not in DISPATCHERS:
                    raise ArchfitError(
                        f"its {op} backend {backend.name!r} has tactics, which are only for "
                        f"{' and '.join(DISPATCHERS)}"
                    )
                offers[op, backend.name] = Offer(name, op, backend, entry_point)
    if not offers:
        raise ArchfitError("it offers no backend; are its hooks marked with @core.hookimpl?")
    return tuple(offers.values())
