"""Run the standard set of benchmarks, and compare, merge or chart the results of such runs."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.common.chart import chart
from benchmarks.common.results import Results, compare, merge, save
from benchmarks.common.runner import SECTIONS, run_sections
from benchmarks.common.script import new_parser, run_script
from core.device import resolve_device


def parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    parser.prog = "python -m benchmarks"
    add = parser.add_subparsers(dest="command", required=True).add_parser
    command = add("run", help="measure; the exit status is 1 if a section fails")
    command.add_argument("--json", type=Path, required=True)
    command.add_argument("--only", nargs="+", default=list(SECTIONS), help=", ".join(SECTIONS))
    command.add_argument("--quick", action="store_true", help="use tiny sizes, as a smoke test")
    command = add("compare", help="set two runs of one configuration side by side")
    command.add_argument("runs", type=Path, nargs=2)
    command = add("merge", help="join runs of some sections each")
    command.add_argument("runs", type=Path, nargs="+")
    command.add_argument("--json", type=Path, required=True)
    command = add("chart", help="plot a run's figures")
    command.add_argument("runs", type=Path, nargs=1)
    command.add_argument("--svg", type=Path, required=True)
    return parser


def main(command: str, **options: Any) -> int:
    if command == "run":
        device, _ = resolve_device("cuda")
        results = run_sections(options["only"], device, options["json"], quick=options["quick"])
        return int(any(section.error for section in results.sections.values()))
    runs = [Results.read(path) for path in options["runs"]]
    if command == "compare":
        print("\n".join(compare(*runs)))
    elif command == "merge":
        merge(runs).write(options["json"])
    else:
        save(options["svg"], chart(*runs))
    return 0


if __name__ == "__main__":
    run_script(main, parser())
