"""For a child process: whether Triton's kernels for Hopper fence what cp.async gives to wgmma."""

import importlib
import re
from unittest import mock

import triton.language as tl

from core.device import PROFILES
from core.testing import compiling

_STEPS = re.compile(r"cp\.async\.(wait)|begin inline asm\s+(fence)\.proxy|(wgmma)\.mma")


def pipelined_products(report, module, backend, requests):
    """Each kernel in which wgmma follows a wait for cp.async, and whether our fence lies between.

    The module is made to take this Triton for an old one. A new one's own fences do not count.
    """
    importlib.import_module(module)._OLD_TRITON = tl.constexpr(True)
    kernels = compiling.compile_instead_of_launching(PROFILES["h200"])
    with mock.patch.object(compiling, "compile_instead_of_launching", return_value=kernels):
        assert compiling._compile(report, backend, requests, "h200") is None
    found = {}
    for kernel in kernels:
        order = " ".join(map("".join, _STEPS.findall(kernel.asm["ptx"])))
        if re.search(r"wait (fence )*wgmma", order):
            found[kernel.name] = found.get(kernel.name, True) and "wait wgmma" not in order
    return found
