"""The kit's way to compile sooner changes no kernel."""

import pytest

from core.isolation import Child


def test_sharing_the_optimizers_work_changes_no_ptx(tmp_path):
    pytest.importorskip("triton")
    cold = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_ALWAYS_COMPILE": "1"}
    with Child({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **cold}) as child:
        plain, shared, runs = child.call("support.lowering:both_ways", ["rtx3090", "rtx4090"])
    assert shared == plain
    assert (len(set(plain)), runs) == (4, 2)
