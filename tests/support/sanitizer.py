"""Running a script that launches kernels under compute-sanitizer."""

import shutil
from pathlib import Path

import pytest

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]

# On its first call cuda-bindings asks for every function that it knows, and an older driver lacks
# some. Once CUDA has started, memcheck would count each of those as an error.
_START = """
import runpy, sys
from cuda.bindings import driver
driver.cuDriverGetVersion()
sys.path[:0] = {folders}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_sanitized(tool, script, *args):
    """Fails if the script does or the tool finds anything. The script may import `support`."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    from benchmarks.end_to_end.sanitizer import sanitize  # which needs cuda-bindings

    start = _START.format(folders=[str(script.parent), str(Path(__file__).parents[1])])
    findings, log = sanitize(tool, ["-c", start, str(script), *args], caching=False)
    assert not findings, log
