"""The MoE backend: a router, and the `Experts` operator with buffers allocated for each call."""

from collections.abc import Iterable

import torch
from torch import Tensor

from core.cuda.arguments import require_form
from core.cuda.qpn.checks import leading
from core.cuda.qpn.experts import Experts
from core.cuda.qpn.layout import padded
from core.cuda.qpn.packing import pad_to_steps
from core.cuda.router import Router
from core.device import Device
from core.formats import Weight
from core.ops.moe import Banks, Moe, MoeRequest, MoeWeights


def build(
    request: MoeRequest,
    weights: MoeWeights[Weight],
    device: Device,
    metadata_bytes: int = 4,
    w13_reader: str = "cooperative",
) -> Moe:
    experts = Experts(request, device, metadata_bytes, w13_reader)

    def run(
        banks: Banks, x: Tensor, ids: Tensor, shares: Tensor, waves: Iterable[Tensor] | None = None
    ) -> Tensor:
        require_form("x", x, device, torch.float16, leading(x), request.hidden)
        x = pad_to_steps(x)
        out = x.new_empty(x.shape)
        intermediate = x.new_empty((len(x), request.top_k, padded(request.intermediate)))
        experts(out, intermediate, banks, x, ids.contiguous(), shares.contiguous(), waves)
        return out[:, : request.hidden].contiguous()

    route = Router(request, device, weights)
    return Moe(banks=experts.pack(weights), route=route, run=run, run_in_waves=run)
