"""Running a benchmark from the command line."""

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

from core import ArchfitError
from core.device import resolve_device

Main = Callable[..., int | None]
"""Takes the parsed arguments as keywords, and may return an exit status."""


def new_parser(docstring: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=docstring, formatter_class=formatter)


def run_script(main: Main, parser: argparse.ArgumentParser) -> NoReturn:
    """An `ArchfitError` becomes one line of text and the exit status 2."""
    try:
        sys.exit(main(**vars(parser.parse_args())))
    except ArchfitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def run_on_gpu(main: Main, parser: argparse.ArgumentParser) -> NoReturn:
    """The same for a `main` whose first argument is the device."""
    run_script(lambda **arguments: main(resolve_device("cuda")[0], **arguments), parser)
