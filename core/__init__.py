"""archfit: LLM inference backends as plugins, chosen for the device in front of you.

Most names are imported when they are first used. Importing torch takes seconds, during which the
command must answer to Ctrl-C, and which the tokenizer's process is spared.
"""

import importlib
from typing import TYPE_CHECKING, Any

from core.errors import ArchfitError, PromptTooLong

if TYPE_CHECKING:
    from core.backend import API_VERSION, Backend, Option, Priority
    from core.device import Device
    from core.engine.job import Completion, Job
    from core.engine.llm import LLM
    from core.engine.remote.llm import RemoteLLM
    from core.hookspecs import hookimpl
    from core.selection.draws import verify_draw
    from core.selection.select import select_backends
    from core.selection.selection import Selection
    from core.syntax.message import Message, ToolCall

__all__ = [
    "API_VERSION",
    "LLM",
    "ArchfitError",
    "Backend",
    "Completion",
    "Device",
    "Job",
    "Message",
    "Option",
    "Priority",
    "PromptTooLong",
    "RemoteLLM",
    "Selection",
    "ToolCall",
    "hookimpl",
    "select_backends",
    "verify_draw",
]

_EXPORTS = {
    "core.backend": ("API_VERSION", "Backend", "Option", "Priority"),
    "core.device": ("Device",),
    "core.engine.job": ("Completion", "Job"),
    "core.engine.llm": ("LLM",),
    "core.engine.remote.llm": ("RemoteLLM",),
    "core.hookspecs": ("hookimpl",),
    "core.selection.draws": ("verify_draw",),
    "core.selection.select": ("select_backends",),
    "core.selection.selection": ("Selection",),
    "core.syntax.message": ("Message", "ToolCall"),
}
_PACKAGES = ("checkpoint", "cuda", "formats", "models", "ops", "syntax", "tuning")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"core.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(module), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_PACKAGES})
