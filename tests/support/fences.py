"""For a child process: whether Triton's kernels for Hopper fence what cp.async gives to wgmma."""

import re
from unittest import mock

from core.device import PROFILES
from core.testing import compiling


def pipelined_products(report, backend, requests):
    """Each kernel in which wgmma follows a wait for cp.async, and whether a fence lies between."""
    kernels = compiling.compile_instead_of_launching(PROFILES["h200"])
    with mock.patch.object(compiling, "compile_instead_of_launching", return_value=kernels):
        assert compiling._compile(report, backend, requests, "h200") is None
    found = {}
    for kernel in kernels:
        steps = re.findall(r"cp\.async\.wait|fence\.proxy\.async|wgmma\.mma", kernel.asm["ptx"])
        order = " ".join(steps)
        if re.search(r"wait (fence\S+ )*wgmma", order):
            found[kernel.name] = found.get(kernel.name, True) and "wait wgmma" not in order
    return found
