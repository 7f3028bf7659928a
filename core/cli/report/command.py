"""The command line of `archfit report`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from core.device import resolve_device
from core.discovery.plugins import discover
from core.errors import ArchfitError, printable, summarize
from core.storage import give_triton_a_cache

_INTERRUPTED = 130


def report(
    output: Annotated[
        Path | None,
        typer.Option(help="A new file. Default: archfit-report.json, or a numbered one."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda:N or rehearse:PROFILE. Default: the GPU, if any.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Just this plugin or backend. Once for each.")
    ] = None,
    show: Annotated[Path | None, typer.Option(help="Summarize this report. Needs no GPU.")] = None,
    export: Annotated[Path | None, typer.Option(help="With --show: write its draw here.")] = None,
) -> None:
    """Check, time and tune this card's kernels, and write a file to attach to an issue."""
    if show and (output or device or only):
        raise ArchfitError("--show takes no --output, --device or --only")
    if export and not show:
        raise ArchfitError("--export takes the draw from a report, which --show names")
    raise typer.Exit(_show(show, export) if show else _make(output, device, only or []))


def _make(output: Path | None, name: str | None, only: list[str]) -> int:
    # These bring in the kit, which most commands do without.
    from core.cli.report.file import ReportFile, encode
    from core.cli.report.summary import has_passed, summary
    from core.cli.report.survey import Survey

    device, notes = resolve_device(name)
    if not device.is_here:
        raise ArchfitError(
            f"{device} is only a description: it can be planned for, not reported on"
        )
    for note in notes:
        logging.getLogger("archfit").warning("%s", note)
    if device.is_gpu:
        give_triton_a_cache()
    survey = Survey(device, discover(), only)
    file = ReportFile(output and Path(os.path.expanduser(output)))
    try:
        survey.run(file.write)
    except KeyboardInterrupt:
        pass
    finally:
        file.write(contents := survey.contents())
    print(
        printable("\n".join(summary(contents))), file=sys.stdout if file.is_current else sys.stderr
    )
    if not file.is_current:
        print(encode(contents), end="")
        raise ArchfitError(f"{file.path} could not be written, so the report is on standard output")
    print(f"Attach {file.path} to an issue. Nothing was sent.")
    return int(not has_passed(contents)) if contents["complete"] else _INTERRUPTED


def _show(path: Path, folder: Path | None) -> int:
    from core.cli.report.draw import export
    from core.cli.report.file import read_report
    from core.cli.report.summary import conclusions, summary

    contents, plugins = read_report(path), discover()
    try:
        lines = [*summary(contents), *conclusions(contents, plugins)]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArchfitError(f"the report {path} is damaged ({summarize(error)})") from error
    print(printable("\n".join(lines)))
    if folder:
        print(f"exported {export(contents['draw'], folder)}")
    return 0
