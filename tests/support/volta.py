"""Running what a V100 or a T4 would run, on the GPU that is here."""

import collections
import functools
import subprocess
import tempfile
from pathlib import Path

import attrs

from core.cuda import compiler
from core.device import PROFILES
from support.rig import here


def pose_as(profile, monkeypatch):
    """This GPU under a profile's description, which is all that launchers go by.

    Both compilers still make code for the GPU itself.
    """
    monkeypatch.setattr("core.cuda.kernel.targets", lambda device: compiler.targets(here()))
    return attrs.evolve(PROFILES[profile], index=here().index)


def use_ptx_of(device, monkeypatch):
    """Triton compiles for the device down to PTX, and only the assembler knows the real GPU.

    Gives a set that gains the name of every kernel that is launched.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    # An earlier torch.compile may have chosen torch's ptxas, which in CUDA 13 lacks sm_70.
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    target = GPUTarget("cuda", int(device.arch.removeprefix("sm_")), 32)
    run, caches, launched = JITFunction.run, {}, set()

    def run_foreign(function, *arguments, **keywords):
        if function.fn not in caches:  # those of other tests hold kernels for the real GPU
            caches[function.fn] = collections.defaultdict(function.create_binder)
            monkeypatch.setattr(function, "device_caches", caches[function.fn])
        kernel = run(function, *arguments, **keywords | {"warmup": True})
        assert f".target {device.arch}\n" in kernel.asm["ptx"]
        kernel.kernel = _assemble(kernel.asm["ptx"], here().arch)
        launched.add(kernel.name)
        return run(function, *arguments, **keywords)

    monkeypatch.setattr(type(driver.active), "get_current_target", lambda self: target)
    monkeypatch.setattr(JITFunction, "run", run_foreign)
    return launched


@functools.cache
def _assemble(ptx, arch):
    """Not left to the driver, which refuses PTX that is newer than itself."""
    from triton.backends.nvidia.compiler import get_ptxas

    ptxas = get_ptxas(int(arch.removeprefix("sm_"))).path
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([ptxas, f"--gpu-name={arch}", source, "-o", cubin], check=True)
        return cubin.read_bytes()
