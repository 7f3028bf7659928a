"""Requests, weights and calls for the tests of QPN."""

import torch

from archfit_awq_qpn.qpn.experts import Experts
from archfit_awq_qpn.qpn.gemm import QpnGemm
from archfit_awq_qpn.qpn.packing import pad_to_steps
from archfit_awq_qpn.qpn.sizes import padded
from core.ops import GemmRequest, GemmWeights, MoeRequest
from core.testing.tensors import Rng
from support.rig import WHERE, here, randn

VARIANTS = [(4, "scalar"), (3, "scalar"), (3, "cooperative")]


def int4(kind, group_size, **fields):
    fields = {"zero_points": True} | fields
    return kind(dtype=torch.float16, format="int4", group_size=group_size, **fields)


def dense(inputs, outputs, group_size, **more):
    return int4(GemmRequest, group_size, in_features=inputs, out_features=outputs, **more)


def mixture(hidden, inner, group_size, *, experts, top_k, **more):
    sizes = {"hidden": hidden, "intermediate": inner, "experts": experts, "top_k": top_k}
    return int4(MoeRequest, group_size, **sizes, **more)


def weights_of(request, where=WHERE):
    rng = Rng(torch.device(where))
    if isinstance(request, GemmRequest):
        return GemmWeights(rng.weight(request, request.out_features, request.in_features))
    return rng.experts(request)


def each_layout(request, weights, device=None):
    return [QpnGemm(request, weights, device or here(), size) for size in (4, 3)]


def routed(request, tokens):
    """x, ids and shares. An expert may come twice, and about one id in ten is a stray."""
    shape = (tokens, request.top_k)
    ids = torch.randint(request.experts, shape, dtype=torch.int32)
    strays = torch.tensor([-1, request.experts, 2**31 - 1, -(2**31)], dtype=torch.int32)
    ids = torch.where(torch.rand(shape) < 0.1, strays[torch.randint(4, shape)], ids)
    x = randn(tokens, request.hidden, dtype=torch.float16)
    return x, ids.to(WHERE), torch.rand(shape, device=WHERE)


class Layer:
    """The operator with its banks."""

    def __init__(self, request, weights, variant=VARIANTS[0], device=None):
        self.request = request
        self.operator = Experts(request, device or here(), *variant)
        self.banks = self.operator.pack(weights)

    def __call__(self, x, ids, shares):
        """The result and the intermediate, written over NaN."""
        hidden, inner = self.request.hidden, self.request.intermediate
        x = pad_to_steps(x)
        out = torch.full_like(x, torch.nan)
        intermediate = x.new_full((*ids.shape, padded(inner)), torch.nan)
        self.operator(out, intermediate, self.banks, x, ids, shares)
        return out[:, :hidden], intermediate[..., :inner]


def captured(function, *arguments):
    """Gives a function that replays the call with other values."""
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)

    def replay(*values):
        for argument, value in zip(arguments, values, strict=True):
            argument.copy_(value)
        graph.replay()
        return result

    return replay
