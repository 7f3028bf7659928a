"""`archfit report` on CUDA kernels that are wrong, stray or hang."""

import pytest

from support import reports
from support.fake_plugins import offering
from support.reports import outcomes, written

in_empty_folder = reports.in_empty_folder


SPOILING_KERNELS = """
extern "C" __global__ void right(float* y) {}
extern "C" __global__ void wrong(float* y) { y[0] += 1000; }
extern "C" __global__ void strays(float* y) { *(volatile float*)16 = 0; }

// It ends by itself after 45 s, so it cannot wedge the card.
extern "C" __global__ void hangs(float* y) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < 45000000000ull);
}
"""

ON_CUDA = (
    offering(
        "backend('right', build=spoiled('right'))",
        *(
            f"backend({name!r}, build=spoiled({name!r}), dtypes=['float32'])"
            for name in ("wrong", "strays", "hangs")
        ),
    )
    + """
from pathlib import Path
from core import cuda

def spoiled(name):
    def build(request, weights, device):
        kernel = cuda.Kernel(Path(__file__).with_name("spoil.cu"), name, device)

        def gemm(x, residual=None):
            y = x @ weights.weight.values.T
            kernel.launch(1, 1, y)
            return y

        return gemm

    return build
"""
)


@pytest.mark.gpu
def test_it_catches_a_wrong_a_straying_and_a_hanging_cuda_kernel(archfit, plug, monkeypatch):
    (plug("planted", ON_CUDA) / "spoil.cu").write_text(SPOILING_KERNELS)
    monkeypatch.setenv("ARCHFIT_VERIFY_TIMEOUT", "12")
    status, out, _ = archfit("report", "--only", "planted")
    report = written()
    found = outcomes(report)
    assert (status, report["complete"], found["planted.right"]) == (1, True, ("passed", None)), out
    assert found["planted.hangs"] == ("hung", "hung for 12 s while running 1 row(s)")
    assert found["planted.wrong"][0] == found["planted.strays"][0] == "failed"
    assert "its result for 1 row(s) is off by" in found["planted.wrong"][1]
    assert "illegal" in found["planted.strays"][1]
    assert any(check.get("captured") for check in report["checks"])
    timed = [(each["step"], each["captured"], each["roofline"] > 0) for each in report["timings"]]
    assert timed == [(step, True, True) for step in ("decode 1", "decode 32", "prefill 2048")]
