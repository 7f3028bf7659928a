"""Requests, weights and calls for the tests of QPN."""

import torch

from archfit_awq_qpn.qpn.experts import Experts
from core.cuda.qpn.gemm import QpnGemm
from core.cuda.qpn.layout import padded
from core.cuda.qpn.packing import pad_to_steps
from core.ops import GemmRequest, MoeRequest
from support.rig import here

VARIANTS = [(4, "scalar"), (3, "scalar"), (3, "cooperative")]


def int4(kind, group_size, **fields):
    fields = {"zero_points": True} | fields
    return kind(dtype=torch.float16, format="int4", group_size=group_size, **fields)


def dense(inputs, outputs, group_size, **more):
    return int4(GemmRequest, group_size, in_features=inputs, out_features=outputs, **more)


def mixture(hidden, inner, group_size, *, experts, top_k, **more):
    sizes = {"hidden": hidden, "intermediate": inner, "experts": experts, "top_k": top_k}
    return int4(MoeRequest, group_size, **sizes, **more)


def each_layout(request, weights, device=None):
    return [QpnGemm(request, weights, device or here(), size) for size in (4, 3)]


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
