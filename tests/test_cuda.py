"""Compiling with NVRTC, the cache of kernels, and launches."""

import errno
import threading

import pytest
import torch

import core
from core import cuda
from core.cuda import cache, compiler
from core.device import PROFILES, resolve_device

pytestmark = pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")

SOURCE = """
#include "ptx.cuh"
#include "step.cuh"
extern "C" __global__ void fill(float* out, const float* absent, int count, float scale) {
  await_previous_kernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = scale * i * kStep + OFFSET + (absent != nullptr);
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("ARCHFIT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "step.cuh").write_text("constexpr int kStep = 1;")
    (tmp_path / "fill.cu").write_text(SOURCE)
    return tmp_path / "fill.cu"


@pytest.fixture
def compiled(monkeypatch):
    """The targets that NVRTC is run for."""
    calls, compile = [], compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda *a: calls.append(a[1]) or compile(*a))
    return calls


def test_targets_go_from_the_exact_one_to_the_plain_one():
    assert cuda.targets(PROFILES["rtx4090"]) == ["sm_89"]
    assert cuda.targets(PROFILES["h200"]) == ["sm_90a", "sm_90"]
    assert cuda.targets(PROFILES["b200"]) == ["sm_100a", "sm_100f", "sm_100"]
    assert cuda.targets(PROFILES["gb10"]) == ["sm_121a", "sm_121f", "sm_120f", "sm_121"]
    assert cuda.targets(resolve_device("cpu")[0]) == []


def test_d4_whatever_goes_into_a_kernel_is_in_its_name(source, compiled, monkeypatch):
    first = cache.cubin(source, "sm_80", {"OFFSET": 0})
    assert (cache.cubin(source, "sm_80", {"OFFSET": 0}), len(compiled)) == (first, 1)
    others = [
        cache.cubin(source, "sm_80", {"OFFSET": 1}),
        cache.cubin(source, "sm_86", {"OFFSET": 0}),
    ]
    source.with_name("step.cuh").write_text("constexpr int kStep = 2;")
    others.append(cache.cubin(source, "sm_80", {"OFFSET": 0}))
    assert len({first, *others}) == 4
    monkeypatch.setattr(compiler, "version", lambda: "12.1")
    cache.cubin(source, "sm_80", {"OFFSET": 0})
    assert len(compiled) == 5


@pytest.mark.parametrize("length", [0, 200])
def test_a_damaged_file_is_compiled_again(source, compiled, length):
    first = cache.cubin(source, "sm_80", {"OFFSET": 0})
    (file,) = (source.parent / "cache").rglob("fill-*")
    file.write_bytes(file.read_bytes()[:length])
    assert [cache.cubin(source, "sm_80", {"OFFSET": 0}) for _ in range(2)] == [first] * 2
    assert len(compiled) == 2


def test_a_full_cache_folder_costs_one_warning(source, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert all(cache.cubin(source, "sm_80", {"OFFSET": n}) for n in range(2))
    (warning,) = caplog.messages
    assert "No space left" in warning
    assert not [file for file in (source.parent / "cache").rglob("*") if file.is_file()]


def test_errors_name_their_cause(source):
    device, defines = PROFILES["rtx5090"], {"OFFSET": 0}
    with pytest.raises(core.ArchfitError, match=r'(?s)fill\.cu for sm_120a.*"OFFSET" is undefined'):
        cuda.Kernel(source, "fill", device)
    with pytest.raises(core.ArchfitError, match="cannot run fill compiled for sm_121a"):
        cuda.Kernel(source, "fill", device, target="sm_121a", defines=defines)
    with pytest.raises(core.ArchfitError, match=r"needs 147456 bytes .* has 101376"):
        cuda.Kernel(source, "fill", device, defines=defines, shared=147_456)
    with pytest.raises(core.ArchfitError, match="only a description"):
        cuda.Kernel(source, "fill", device, defines=defines).launch(1, 32)


@pytest.mark.gpu
def test_a_launch_from_a_new_thread_and_in_a_graph(source):
    kernel = cuda.Kernel(source, "fill", resolve_device(None)[0], defines={"OFFSET": 3})
    out = torch.zeros(70, device="cuda")
    thread = threading.Thread(target=kernel.launch, args=(3, 32, out, None, 69, 0.5))
    thread.start()
    thread.join()
    assert out.tolist() == [3 + i / 2 for i in range(69)] + [0]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel.launch(3, 32, out, out, 70, 1.0, dependent=True)
    assert out[-1] == 0
    graph.replay()
    assert out.tolist() == [4 + i for i in range(70)]
