"""The typer application, and how it reports warnings and errors on the terminal."""

import io
import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from core.cli import chat, commands, machine, serve, tune
from core.cli.options import with_selection_options
from core.cli.report.command import report
from core.errors import ArchfitError

FOR_CONVERSATIONS = {
    "max_context": "auto",
    "max_step_tokens": "auto",
    "prefix_cache": True,
    "speculation": "auto",
}

app = typer.Typer(
    help="Pick the inference backends that run on your device, and run models through them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    with_selection_options(serve.serve, defaults=FOR_CONVERSATIONS, vllm_names=True),
    with_selection_options(chat.chat, defaults=FOR_CONVERSATIONS, vllm_names=True),
    with_selection_options(commands.plan),
    with_selection_options(commands.generate),
    with_selection_options(commands.bench, without=["tensor_parallel", "prefix_cache"]),
    with_selection_options(machine.check, without=["verify"]),
    with_selection_options(tune.tune, without=["verify", "tuning"]),
    report,
    machine.devices,
    machine.plugins,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"archfit {metadata.version('archfit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + super().format(record)


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply may have what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("archfit").addHandler(handler)
    try:
        app(prog_name="archfit")
    except ArchfitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
