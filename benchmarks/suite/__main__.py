"""The suite's commands."""

import argparse
import sys
from pathlib import Path

from benchmarks.suite import SECTIONS
from benchmarks.suite.chart import chart
from benchmarks.suite.results import Results, compare, merge, save
from benchmarks.suite.runner import run_sections
from core import ArchfitError
from core.device import resolve_device


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.suite")
    add = parser.add_subparsers(dest="command", required=True).add_parser
    command = add("run", help="measure; the status is 1 if a section fails or a bar is missed")
    command.add_argument("--json", type=Path, required=True)
    command.add_argument("--only", nargs="+", default=SECTIONS, help=", ".join(SECTIONS))
    command = add("compare", help="set two runs of one configuration side by side")
    command.add_argument("runs", type=Path, nargs=2)
    command = add("merge", help="join runs of some sections each")
    command.add_argument("runs", type=Path, nargs="+")
    command.add_argument("--json", type=Path, required=True)
    command = add("chart", help="draw each figure against its bar")
    command.add_argument("runs", type=Path, nargs=1)
    command.add_argument("--svg", type=Path, required=True)
    return parser


def main(words: list[str]) -> int:
    arguments = _parser().parse_args(words)
    if arguments.command == "run":
        device, _ = resolve_device("cuda")
        results = run_sections(arguments.only, device, arguments.json)
        failed = any(section.error for section in results.sections.values())
        return int(failed or not all(figure.meets_bar for figure in results.figures.values()))
    runs = [Results.read(path) for path in arguments.runs]
    if arguments.command == "compare":
        print("\n".join(compare(*runs)))
    elif arguments.command == "merge":
        merge(runs).write(arguments.json)
    else:
        save(arguments.svg, chart(*runs))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except ArchfitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
