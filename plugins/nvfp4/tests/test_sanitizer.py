from pathlib import Path

import pytest
import torch

from support.sanitizer import TOOLS, run_sanitized


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_compute_sanitizer_finds_nothing(tool):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper for every kind of tactic")
    run_sanitized(tool, Path(__file__).with_name("launch_each_kernel.py"), tool)
