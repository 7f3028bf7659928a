"""The loader on this machine's GPU, or without one on tensors of the CPU."""

import contextlib

import attrs
import torch

from archfit_direct_load.load import DirectLoad
from core.device import resolve_device
from core.ops import LoadRequest
from support import described_gpu
from support.rig import ON_GPU

BACKEND = "direct_load.ring"


def direct_load(**changes):
    device = attrs.evolve(resolve_device(None)[0] if ON_GPU else described_gpu(), **changes)
    return contextlib.closing(DirectLoad(LoadRequest(dtype=torch.float16), None, device))
