"""The MoE backend: a router, and the `Experts` operator with buffers allocated for each call."""

import torch
from torch import Tensor

from archfit_awq_qpn.qpn.checks import leading
from archfit_awq_qpn.qpn.experts import Banks, Experts
from archfit_awq_qpn.qpn.packing import pad_to_steps
from archfit_awq_qpn.qpn.sizes import padded
from core import Device
from core.cuda.arguments import require_form
from core.cuda.router import Router
from core.ops import Int4Weight, Moe, MoeRequest, MoeWeights


def build(
    request: MoeRequest,
    weights: MoeWeights[Int4Weight],
    device: Device,
    metadata_bytes: int,
    w13_reader: str,
) -> Moe:
    experts = Experts(request, device, metadata_bytes, w13_reader)

    def run(banks: Banks, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        require_form("x", x, device, torch.float16, leading(x), request.hidden)
        x = pad_to_steps(x)
        out = x.new_empty(x.shape)
        intermediate = x.new_empty((len(x), request.top_k, padded(request.intermediate)))
        experts(out, intermediate, banks, x, ids.contiguous(), shares.contiguous())
        return out[:, : request.hidden].contiguous()

    return Moe(banks=experts.pack(weights), route=Router(request, device), run=run)
