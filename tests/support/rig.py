"""For tests of kernels that go beyond the kit's cases."""

import contextlib
import functools
from unittest import mock

import attrs
import pytest
import torch

import core
from core.cuda import cache, compiler, kernel
from core.device import PROFILES, resolve_device
from core.testing.rig import Rig
from core.testing.trial import offer_for

ON_GPU = torch.cuda.is_available()
WHERE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter runs a bfloat16 request in float32, so there float16 is what shows roundings.
DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16]
HALF = torch.bfloat16 if ON_GPU else torch.float16

needs_nvrtc = pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")


@functools.cache
def here():
    return resolve_device(None)[0]


@contextlib.contextmanager
def older_card_here(profile):
    """A device whose kernels run on this GPU as PTX, which the driver compiles."""

    def as_ptx(source, target, defines):
        return compiler.compile(source, target, defines).ptx.encode() + b"\0"

    afresh = functools.cache(kernel._cubin.__wrapped__)
    with mock.patch.object(cache, "cubin", as_ptx), mock.patch.object(kernel, "_cubin", afresh):
        yield attrs.evolve(PROFILES[profile], index=here().index)


ampere_here = functools.partial(older_card_here, "rtx3090")


def trial(backend, request):
    return Rig.at_hand(offer_for(backend, request), request).trial()


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(*shape, device=WHERE) * scale).to(dtype)


def reference(request, weights=None):
    return core.select_backends(requests=[request], force="reference").build(request, weights)


def has_gpu_memory(gib):
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() >= gib * 2**30
