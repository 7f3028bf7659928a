"""Compiling a plugin's kernels for a GPU that is not here, by dry-running its launchers.

It takes a process of its own, because the tests' Triton is in interpreter mode.
"""

import json
import os
import runpy
import subprocess
import sys

from support import ROOT, described_gpu

# The oldest target, the least shared memory at both ends of the range, and the most.
CARDS = {(8, 6): 101_376, (9, 0): 232_448, (12, 0): 101_376}


def shared_memory_by_kernel(test_file, capability):
    """Run the file's `launch_everything(device)`, and give each kernel's largest need."""
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", __name__, test_file, *map(str, capability)]
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def compile_instead_of_launching(capability):
    """Gives a list that every compiled kernel is appended to."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    class NoDriver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", 10 * capability[0] + capability[1], 32)

    compiled, run = [], JITFunction.run
    driver.set_active(NoDriver())
    JITFunction.run = lambda *args, **kwargs: compiled.append(
        run(*args, **kwargs | {"warmup": True})
    )
    return compiled


if __name__ == "__main__":
    capability = (int(sys.argv[2]), int(sys.argv[3]))
    kernels = compile_instead_of_launching(capability)
    device = described_gpu(capability, shared_memory=CARDS[capability])
    runpy.run_path(sys.argv[1])["launch_everything"](device)
    kernels.sort(key=lambda kernel: kernel.metadata.shared)
    print(json.dumps({kernel.name: kernel.metadata.shared for kernel in kernels}))
