from pathlib import Path

import pytest

from support.rig import here
from support.sanitizer import TOOLS, run_sanitized


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    if here().arch != "sm_90":
        pytest.skip("needs Hopper for every kind of tactic")
    run_sanitized(tool, Path(__file__).with_name("launch_each_kernel.py"), tool)
