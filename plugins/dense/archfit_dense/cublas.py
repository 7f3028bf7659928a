"""The plain product, for cards and dtypes that the fused kernels do not take."""

import torch

from core import Device
from core.ops import Gemm, GemmRequest, GemmWeights


def build(request: GemmRequest, weights: GemmWeights, device: Device) -> Gemm:
    transposed = weights.weight.values.T
    return lambda x, residual=None: torch.mm(x, transposed)
