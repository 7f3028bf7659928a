"""The `archfit` command."""

import logging
import sys

import typer

from core.cli import commands, machine, tune
from core.cli.options import with_selection_options
from core.errors import ArchfitError

app = typer.Typer(
    help="Pick the inference backends that run on your device, and run models through them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    with_selection_options(commands.plan),
    with_selection_options(commands.generate),
    with_selection_options(commands.bench, without=["tensor_parallel"]),
    with_selection_options(machine.check, without=["verify"]),
    with_selection_options(tune.tune, without=["verify", "tuning"]),
    machine.devices,
    machine.plugins,
):
    app.command()(command)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("archfit").addHandler(handler)
    try:
        app(prog_name="archfit")
    except ArchfitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
