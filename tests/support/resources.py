"""For a child process: the shared memory and the stack that Triton's kernels take on a card."""

import re
import subprocess
import tempfile

import torch
from triton import knobs

from core.device import PROFILES
from core.testing.compiling import compile_instead_of_launching
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from core.testing.trial import offer_for


def of_a_step(report, backend, request, profile, chunks, draft_rows=0):
    """By the name of each kernel that a step of these sequences launches, those two in bytes."""
    kernels = compile_instead_of_launching(PROFILES[profile])
    reach = Reach(rows=request.max_rows, sequences=len(chunks))
    exercise = exercise_for(request, Rng(torch.device("cpu")), reach)
    op = offer_for(backend, request).build(request, exercise.weights(), PROFILES[profile])
    op(*exercise.arguments(chunks, draft_rows=draft_rows))
    return {kernel.name: (kernel.metadata.shared, _stack_bytes(kernel)) for kernel in kernels}


def _stack_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
