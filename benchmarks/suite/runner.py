"""Running sections one after another, so that a failure loses nothing but its own figures."""

import importlib
import json
import tempfile
import time
import traceback
from collections.abc import Collection
from pathlib import Path

from benchmarks.suite import SECTIONS
from benchmarks.suite.context import Context
from benchmarks.suite.results import Results, Section
from core import ArchfitError, Device
from core.errors import summarize


def run_sections(names: Collection[str], device: Device, out: Path) -> Results:
    """In the suite's own order, and with `out` rewritten after every figure."""
    if unknown := [name for name in names if name not in SECTIONS]:
        raise ArchfitError(f"there is no section {unknown[0]!r}, only {', '.join(SECTIONS)}")
    results = Results.begin(device)
    try:
        results.write(out)
    except OSError as error:
        raise ArchfitError(f"cannot write {out}: {summarize(error)}") from error
    with tempfile.TemporaryDirectory() as scratch:
        context = Context(device, Path(scratch))
        for name in filter(names.__contains__, SECTIONS):
            _run_section(name, context, results, out)
    return results


def _run_section(name: str, context: Context, results: Results, out: Path) -> None:
    section = results.sections[name] = Section(error="it did not finish")
    start = time.perf_counter()
    try:
        for figure in importlib.import_module(f"benchmarks.suite.{name}").run(context):
            json.dumps([figure.value, figure.configuration, figure.details])  # or no write would do
            section.figures.append(figure)
            print(figure, flush=True)
            results.write(out)
        section.error = None
    except Exception as error:
        section.error = summarize(error)
        if not isinstance(error, ArchfitError):
            traceback.print_exc()
    section.seconds = round(time.perf_counter() - start, 1)
    outcome = f"FAILED: {section.error}" if section.error else "done"
    print(f"[{name}, {section.seconds} s] {outcome}", flush=True)
    results.write(out)
