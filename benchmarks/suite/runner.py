"""Running sections one after another, so that a failure loses nothing but its own figures."""

import importlib
import json
import tempfile
import time
import traceback
from collections.abc import Collection
from pathlib import Path

import attrs

from benchmarks.suite import SECTIONS
from benchmarks.suite.context import Context
from benchmarks.suite.results import Results, Section
from core import ArchfitError, Device
from core.errors import summarize


def run_sections(names: Collection[str], device: Device, out: Path) -> Results:
    """In the suite's own order, and with `out` rewritten after every figure."""
    chosen = {section for name in names for section in _sections_called(name)}
    results = Results.begin(device)
    results.write(out)
    with tempfile.TemporaryDirectory() as scratch:
        context = Context(device, Path(scratch))
        for name in sorted(chosen, key=SECTIONS.index):
            _run_section(name, context, results, out)
    return results


def _sections_called(name: str) -> list[str]:
    """A module's name stands for all of its sections."""
    if sections := [section for section in SECTIONS if name in (section, section.split(":")[0])]:
        return sections
    raise ArchfitError(f"there is no section {name!r}, only {', '.join(SECTIONS)}")


def _run_section(name: str, context: Context, results: Results, out: Path) -> None:
    section = results.sections[name] = Section(error="it did not finish")
    module, *arguments = name.split(":")
    start = time.perf_counter()
    try:
        run = importlib.import_module(f"benchmarks.suite.{module}").run
        for figure in run(context, *arguments):
            json.dumps(attrs.asdict(figure))  # or it would break every later write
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
