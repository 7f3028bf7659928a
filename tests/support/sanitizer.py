"""Running a script that launches kernels under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]

_FLAGS = ["--error-exitcode", "1", "--print-limit", "5", "--show-backtrace", "no"]

# On its first call cuda-bindings asks for every function that it knows, and an older driver lacks
# some. Once CUDA has started, memcheck would count each of those as an error.
_START = """
import runpy, sys
from cuda.bindings import driver
driver.cuDriverGetVersion()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_sanitized(tool, script, *args):
    """Fails if the script does or the tool finds anything. The script may import `support`."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    path = [script.parent, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # so that a tensor ends where its allocation does
    }
    done = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *_FLAGS, sys.executable, "-c", _START, script, *args],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 errors" in done.stdout
