"""Running a script that launches kernels under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]

_FLAGS = ["--error-exitcode", "1", "--print-limit", "5", "--show-backtrace", "no"]


def run_sanitized(tool, script, *args):
    """Fails if the script does or the tool finds anything. The script may import `support`."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that a tensor ends where its allocation does
    }
    done = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *_FLAGS, sys.executable, script, *args],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 errors" in done.stdout
