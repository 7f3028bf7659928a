"""What verification costs: the first start on an untested card, and later ones.

python benchmarks/verification_time.py MODEL

Every measurement is a new process. The first has no verdicts and no compiled kernels.
"""

import os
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
    if len(sys.argv) > 2:
        measure(sys.argv[2], sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as caches:
            env = os.environ | {"ARCHFIT_CACHE_DIR": caches, "TRITON_CACHE_DIR": caches}
            for step in STEPS:
                subprocess.run([sys.executable, __file__, sys.argv[1], step], env=env, check=True)
