"""The hooks. Each takes no argument, returns what a plugin offers, and does nothing else."""

from collections.abc import Iterable
from types import SimpleNamespace

import pluggy

from core.backend import Backend
from core.checkpoint import QuantizationReader
from core.formats import WeightFormat
from core.models import Family
from core.ops.table import OPERATIONS

PROJECT = "archfit"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)

HOOKS: dict[str, type] = {
    **{spec.hook: Backend for spec in OPERATIONS.values()},
    "weight_formats": WeightFormat,
    "quantization_readers": QuantizationReader,
    "model_families": Family,
}
"""Each hook's name, and the type of the objects that it returns."""


@hookspec
def _offers() -> Iterable[object]:  # type: ignore[empty-body]
    """The signature of every hook."""


def plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(SimpleNamespace(**dict.fromkeys(HOOKS, _offers)))  # type: ignore[arg-type]
    return manager
