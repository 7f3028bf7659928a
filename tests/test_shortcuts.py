"""The kit's ways to compile sooner hide no failure, invent none, and reach no real launch."""

import pytest

from core import ArchfitError
from core.cuda import cache, compiler
from core.isolation import Child
from core.testing import shortcuts

SOURCE = 'extern "C" __global__ void waits() { asm volatile("griddepcontrol.wait;"); }'


def test_sharing_the_optimizers_work_changes_no_ptx(tmp_path):
    pytest.importorskip("triton")
    cold = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_ALWAYS_COMPILE": "1"}
    with Child({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **cold}) as child:
        plain, shared, runs = child.call("support.lowering:both_ways", ["rtx3090", "rtx4090"])
    assert shared == plain
    assert (len(set(plain)), runs) == (4, 2)


@pytest.fixture
def source(tmp_path, monkeypatch):
    if not compiler.has_release(12, 9):
        pytest.skip("needs NVRTC 12.9")
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "waits.cu").write_text(SOURCE)
    return tmp_path / "waits.cu"


@pytest.fixture
def quick_cubin(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "cubin", cache.cubin)
        shortcuts.optimize_less_in_nvrtc.__wrapped__()
        return cache.cubin


def test_a_quick_binary_is_assembled_for_its_target_and_kept_apart(source, quick_cubin):
    with pytest.raises(ArchfitError, match=r"(?s)for sm_89.*griddepcontrol.*sm_90"):
        quick_cubin(source, "sm_89", {})
    quick_cubin(source, "sm_90a", {})
    cache.cubin(source, "sm_90a", {})
    assert len(list(source.parent.rglob("waits-sm_90a-*"))) == 2


def test_what_fails_only_unoptimized_is_compiled_in_full(source, quick_cubin, monkeypatch):
    real, flags = compiler.compile(source, "sm_90a").cubin, compiler.flags("sm_90a", {})
    compile, tried = compiler.compile, []

    def needs_the_optimizer(source, target, defines):
        tried.append(compiler.flags(target, defines) == flags)
        return compile(source, target if tried[-1] else "sm_89", defines)

    monkeypatch.setattr(compiler, "compile", needs_the_optimizer)
    assert quick_cubin(source, "sm_90a", {}) == real
    assert tried == [False, True]
