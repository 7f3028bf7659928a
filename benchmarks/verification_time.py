"""What verification costs: the first start on an untested card, and later ones.

python benchmarks/verification_time.py MODEL [--keep FOLDER]

Every measurement is a new process. The first has no verdicts and no compiled kernels.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time

import core
from core.device import resolve_device
from core.selection.check import check

STEPS = ["select, cold", "select, cached", "check, the other backends", *["check, cached"] * 7]


def measure(step: str, model: str) -> None:
    device = resolve_device(None)[0]  # CUDA's start-up is not ours
    start = time.perf_counter()
    if step.startswith("select"):
        choices = core.select_backends(model, verify="always").choices.values()
        outcome = sorted({f"{c.winner.name} {c.verification}" for c in choices if c.verification})
    else:
        checkup = check(model)
        outcome = [f"{len(checkup.verdicts)} trials, {checkup.cached} cached", f"{checkup.passed=}"]
    print(f"{step:<27}{time.perf_counter() - start:8.3f} s on {device}: {', '.join(outcome)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--keep", help="a folder to copy the verdicts to")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.step:
        measure(given.step, given.model)
    else:
        with tempfile.TemporaryDirectory() as caches:
            env = os.environ | {"ARCHFIT_CACHE_DIR": caches, "TRITON_CACHE_DIR": caches}
            for step in STEPS:
                command = [sys.executable, __file__, given.model, "--step", step]
                subprocess.run(command, env=env, check=True)
            if given.keep:
                shutil.copytree(f"{caches}/verdicts", f"{given.keep}/verdicts", dirs_exist_ok=True)
