"""The options that every command with a selection shares: `select_backends`' keywords."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from core.errors import ArchfitError
from core.selection.select import select_backends

_OPTIONS: dict[str, tuple[Any, str]] = {
    "device": (str | None, "cpu, cuda:N, a profile or a device file. Default: the GPU, if any."),
    "dtype": (str | None, "float32, bfloat16 or float16."),
    "max_batch": (int | None, "Sequences at a time. Default: as many as fit, up to 32."),
    "max_context": (int, "Tokens in one sequence."),
    "max_step_tokens": (int, "Tokens in one step. Longer prompts are split."),
    "memory_limit": (str | None, "The most device memory to take, such as 11GiB."),
    "cuda_graphs": (bool | None, "Insist on CUDA graphs, or do without. Default: if possible."),
    "verify": (str, "Try winners first: auto (if untested on this card), always or never."),
    "force": (list[str] | None, "OP=NAME, a plugin or backend for one operation; or NAME for all."),
}

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_selection_options(
    command: Callable[..., None], without: Collection[str] = ()
) -> Callable[..., None]:
    """Show a command's `**keywords` to typer as the options above, with the API's defaults."""
    api = inspect.signature(select_backends).parameters
    shared = [
        api[name].replace(
            annotation=Annotated[kind, typer.Option(help=text, rich_help_panel="Selection")]
        )
        for name, (kind, text) in _OPTIONS.items()
        if name not in without
    ]
    *own, _keywords = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(force: list[str] | None, **arguments: Any) -> None:
        command(force=_parse_force(force), **arguments)

    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return run


def _parse_force(items: list[str] | None) -> dict[str, str] | str | None:
    if not items:
        return None
    if all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    if len(items) > 1:
        raise ArchfitError("--force takes either one NAME, or OP=NAME once for each operation")
    return items[0]
