"""Finding the Triton kernels that spill registers, without the card that they are for."""

import re
import subprocess
import tempfile

from core.device import PROFILES
from core.testing.compiling import Compiler, _random_inputs, compile_instead_of_launching
from core.testing.trial import offer_for


def stack_bytes(backend, request, profile):
    """By kernel, the largest stack frame over the kit's calls. A spill needs one."""
    with Compiler() as child:
        return child.call(f"{__name__}:_stack_bytes", backend, request, profile)


def _stack_bytes(report, backend, request, profile):
    from triton import knobs

    kernels = compile_instead_of_launching(PROFILES[profile])
    _, weights, calls = _random_inputs(request)
    op = offer_for(backend, request).build(request, weights, PROFILES[profile])
    for call, arguments in calls:
        call.apply(op, *arguments)
    frames = {}
    for kernel in set(kernels):
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            frame = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
        frames[kernel.name] = max(frame, frames.get(kernel.name, 0))
    return frames
