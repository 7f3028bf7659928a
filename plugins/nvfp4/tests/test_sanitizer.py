import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer") or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute-sanitizer, and Hopper for every kind of tactic")
    script = Path(__file__).with_name("launch_each_kernel.py")
    flags = [
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--print-limit",
        "5",
        "--show-backtrace",
        "no",
    ]
    done = subprocess.run(
        ["compute-sanitizer", *flags, sys.executable, script, tool],
        env=os.environ
        | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that tensors end as allocated
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 errors" in done.stdout
