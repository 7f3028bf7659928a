"""QPN's layers in every format, on shapes that fill no tile, step or part."""

import contextlib

import torch

from core.cuda.qpn import moe
from core.cuda.qpn.gemm import QpnGemm
from core.ops import GemmRequest, GemmWeights, MoeRequest
from core.testing.tensors import Rng
from support.rig import WHERE, here, randn

_INT4 = {"format": "int4", "group_size": 32, "zero_points": True}


def matrix(inputs, outputs, **fields):
    sizes = {"in_features": inputs, "out_features": outputs}
    return GemmRequest(dtype="float16", max_rows=100, **sizes, **fields)


def mixture(hidden, inner, experts, top_k, **fields):
    sizes = {"hidden": hidden, "intermediate": inner, "experts": experts, "top_k": top_k}
    return MoeRequest(dtype="float16", max_rows=100, **sizes, **fields)


GEMMS = {
    "fp8": matrix(301, 33, format="fp8"),
    "fp8_block": matrix(1357, 70, format="fp8_block", group_size=128),
    "int4": matrix(704, 77, **_INT4),
    "mxfp4": matrix(352, 40, format="mxfp4"),
    "nvfp4": matrix(336, 77, format="nvfp4", quantized_inputs=True),
}
MIXTURES = {
    "dense": mixture(171, 70, 13, 3),
    "fp8": mixture(136, 40, 33, 11, format="fp8", activation="gelu", expert_scales=True),
    "fp8_block": mixture(200, 300, 9, 2, format="fp8_block", group_size=128, dynamic_inputs=True),
    "int4": mixture(160, 160, 13, 3, **_INT4, biases=True),
    "mxfp4": mixture(160, 160, 9, 2, format="mxfp4", activation="clamped", biases=True),
    "nvfp4": mixture(144, 176, 9, 2, format="nvfp4", activation="relu2", sigmoid_routing=True),
}
INT4_OPTIONS = [(3, "scalar"), (3, "cooperative")]
"""Those besides the default."""


def weights_of(request, where=WHERE):
    rng = Rng(torch.device(where))
    if isinstance(request, GemmRequest):
        return GemmWeights(rng.weight(request, request.out_features, request.in_features))
    return rng.experts(request)


def each_variant(request, weights, device=None):
    """The layer, and for int4 also with every other layout and reader."""
    options = [(), *INT4_OPTIONS * (request.format == "int4")]
    if isinstance(request, GemmRequest):
        return [QpnGemm(request, weights, device or here(), *each[:1]) for each in options[:2]]
    return [moe.build(request, weights, device or here(), *each) for each in options]


@contextlib.contextmanager
def sums_allowed_in_float16():
    """A program may set this for speed. torch's default is False."""
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def routed(request, tokens):
    """x, ids and shares. An expert may come twice, and about one id in ten is a stray."""
    shape = (tokens, request.top_k)
    ids = torch.randint(request.experts, shape, dtype=torch.int32)
    strays = torch.tensor([-1, request.experts, 2**31 - 1, -(2**31)], dtype=torch.int32)
    ids = torch.where(torch.rand(shape) < 0.1, strays[torch.randint(4, shape)], ids)
    x = randn(tokens, request.hidden, dtype=torch.float16)
    return x, ids.to(WHERE), torch.rand(shape, device=WHERE)


def in_groups_of_every_size(request):
    """Routes that give the last expert, which ends the banks, and two others 39, 27 and 12."""
    x, ids, shares = routed(request, 39)
    ids[ids == request.experts - 1] = -1
    ids[:, 0], ids[:27, 1], ids[27:, 1] = request.experts - 1, 0, 1
    return x, ids, shares
