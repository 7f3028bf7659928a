"""archfit: LLM inference backends as plugins, chosen for the device in front of you."""

from typing import TYPE_CHECKING, Any

from core.backend import API_VERSION, Backend, Option, Priority
from core.device import Device
from core.errors import ArchfitError
from core.hookspecs import hookimpl
from core.selection.draws import verify_draw
from core.selection.select import select_backends
from core.selection.selection import Selection

if TYPE_CHECKING:
    from core.engine.llm import LLM, Completion

__all__ = [
    "API_VERSION",
    "LLM",
    "ArchfitError",
    "Backend",
    "Completion",
    "Device",
    "Option",
    "Priority",
    "Selection",
    "hookimpl",
    "select_backends",
    "verify_draw",
]


def __getattr__(name: str) -> Any:
    """Import the engine only for those who use it."""
    if name in ("LLM", "Completion"):
        from core.engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
