"""For a child process: what Triton makes of small kernels, with and without the kit's shortcut."""

from unittest import mock

import torch
import triton
import triton.language as tl
from triton._C.libtriton import llvm
from triton.language.extra import libdevice

from core.device import PROFILES
from core.testing.compiling import compile_instead_of_launching
from core.testing.shortcuts import optimize_equal_modules_once


def scaled_exponential(x, FACTOR: tl.constexpr):
    tl.store(x, FACTOR * libdevice.exp(tl.load(x)))  # which has to be linked


def ptx_of_each(profiles):
    function, texts = triton.jit(scaled_exponential), []
    for profile in profiles:
        compile_instead_of_launching(PROFILES[profile])
        texts += [function[(1,)](torch.zeros(1), factor).asm["ptx"] for factor in (2, 3)]
    return texts


def both_ways(report, profiles):
    """The PTX without the shortcut and with it, and how often the latter ran the optimizer."""
    plain = ptx_of_each(profiles)
    with mock.patch.object(llvm, "optimize_module", wraps=llvm.optimize_module) as optimize:
        optimize_equal_modules_once()
        return plain, ptx_of_each(profiles), optimize.call_count
