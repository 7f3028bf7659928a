"""The options that every command with a selection shares: `select_backends`' keywords."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import typer

from core.errors import ArchfitError
from core.selection.select import select_backends

_OPTIONS: dict[str, tuple[Any, str]] = {
    "revision": (str | None, "A branch, tag or commit of a hub model. Default: main."),
    "device": (str | None, "cpu, cuda:N, a profile or a device file. Default: the GPU, if any."),
    "dtype": (str | None, "float32, bfloat16 or float16."),
    "max_batch": (int | None, "Sequences at a time. Default: as many as fit, up to 32."),
    "max_context": (int | None, "Tokens in one sequence. Default: 4096, or the model's limit."),
    "max_step_tokens": (int, "Tokens in one step. Longer prompts are split."),
    "memory_limit": (str | None, "The most device memory to take, such as 11GiB."),
    "cuda_graphs": (bool | None, "Insist on CUDA graphs, or do without. Default: if possible."),
    "verify": (str, "Try winners first: auto (if untested on this card), always or never."),
    "moe_backend": (str, "Experts on the device (fused), on the host (offload), or auto."),
    "moe_pool": (str | None, "Device memory for offloaded experts. Default: most of the rest."),
    "force": (list[str] | None, "OP=NAME, a plugin or backend for one operation; or NAME for all."),
    "options": (list[str] | None, "PLUGIN.NAME=VALUE. `archfit plugins` lists them."),
    "tuning": (str, "Tune missing plans (read-write), refuse to run without (frozen), or off."),
    "tensor_parallel": (int, "Split the model among this many ranks. torchrun starts them."),
}
_FLAGS = {"options": "--option"}  # The flag is repeated for each option.

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_selection_options(
    command: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """Show a command's `**keywords` to typer as the options above, with the API's defaults."""
    api = inspect.signature(select_backends).parameters
    # typer would turn the API's default into a plain number, which counts as asked for.
    defaults = {name: api[name].default for name in _OPTIONS} | {"max_context": None}
    shared = [
        api[name].replace(annotation=Annotated[kind, _option(name, text)], default=defaults[name])
        for name, (kind, text) in _OPTIONS.items()
        if name not in without
    ]
    *own, _keywords = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(force: list[str] | None, options: list[str] | None, **arguments: Any) -> None:
        if arguments["max_context"] is None:
            del arguments["max_context"]
        command(force=_parse_force(force), options=_parse_options(options), **arguments)

    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return run


def given_flags(keywords: Mapping[str, Any]) -> list[str]:
    """Return the flags of a command's `**keywords` that are not at their defaults."""
    api = inspect.signature(select_backends).parameters
    given = (name for name, value in keywords.items() if value not in (api[name].default, {}))
    return [_FLAGS.get(name, f"--{name.replace('_', '-')}") for name in given]


def _option(name: str, text: str) -> Any:
    flags = [_FLAGS[name]] if name in _FLAGS else []
    return typer.Option(*flags, help=text, rich_help_panel="Selection")


def _parse_options(items: list[str] | None) -> dict[str, dict[str, str]]:
    options: dict[str, dict[str, str]] = {}
    for item in items or ():
        if not (match := re.fullmatch(r"([^=]+)\.(\w+)=(.*)", item)):
            raise ArchfitError(f"--option takes PLUGIN.NAME=VALUE, not {item!r}")
        plugin, name, value = match.groups()
        if options.setdefault(plugin, {}).setdefault(name, value) != value:
            raise ArchfitError(f"--option gives {plugin}.{name} two values")
    return options


def _parse_force(items: list[str] | None) -> dict[str, str] | str | None:
    if not items:
        return None
    if all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    if len(items) > 1:
        raise ArchfitError("--force takes either one NAME, or OP=NAME once for each operation")
    return items[0]
