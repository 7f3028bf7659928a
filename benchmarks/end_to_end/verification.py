"""What verification costs: the first start on an untested card, and later ones.

python -m benchmarks.end_to_end.verification MODEL [--keep FOLDER]

Every measurement is a new process. The first has no verdicts and no compiled kernels.
"""

import shutil
from pathlib import Path

from benchmarks.common.processes import empty_caches, in_a_new_process
from benchmarks.common.script import new_parser, run_script
from benchmarks.common.timing import wall_clock
from core import select_backends
from core.cli.check import check
from core.device import resolve_device


def time_select(model: str) -> tuple[float, str]:
    resolve_device(None)  # This starts CUDA, which is not timed.
    with wall_clock() as elapsed:
        choices = select_backends(model, verify="always").choices.values()
    verified = {f"{c.winner.name} {c.verification}" for c in choices if c.verification}
    return elapsed.seconds, ", ".join(sorted(verified))


def time_check(model: str) -> tuple[float, str]:
    resolve_device(None)
    with wall_clock() as elapsed:
        result = check(model)
    return elapsed.seconds, f"{len(result.verdicts)} trials, passed: {result.passed}"


STEPS = {
    "select, cold": time_select,
    "select, cached": time_select,
    "check, the other backends": time_check,
}


def main(model: str, keep: Path | None) -> None:
    with empty_caches() as caches:
        for name, step in STEPS.items():
            seconds, outcome = in_a_new_process(step, model)
            print(f"{name:<27}{seconds:8.3f} s: {outcome}", flush=True)
        if keep:
            shutil.copytree(caches / "verdicts", keep / "verdicts", dirs_exist_ok=True)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--keep", type=Path, help="a folder to copy the verdicts to")
    run_script(main, parser)
