"""The MoE backend: a router, and the operator with memory of its own."""

from pathlib import Path

import torch
from torch import Tensor

from archfit_awq_qpn.qpn.checks import home_of, leading, require_form
from archfit_awq_qpn.qpn.experts import Banks, Experts
from archfit_awq_qpn.qpn.packing import in_whole_steps
from archfit_awq_qpn.qpn.sizes import WARP, padded
from core import Device
from core.cuda import Kernel
from core.ops import Int4Weight, Moe, MoeRequest, MoeWeights

_ROUTER = Path(__file__).with_name("router.cu")


def build(
    request: MoeRequest,
    weights: MoeWeights[Int4Weight],
    device: Device,
    metadata_bytes: int,
    w13_reader: str,
) -> Moe:
    experts = Experts(request, device, metadata_bytes, w13_reader)
    router = Kernel(_ROUTER, "route", device, shared=4 * request.experts)
    where, top_k = home_of(device), request.top_k

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        require_form("logits", logits, where, torch.float16, leading(logits), request.experts)
        ids = logits.new_empty((len(logits), top_k), dtype=torch.int32)
        shares = torch.empty_like(ids, dtype=torch.float32)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        router.launch(
            len(logits), WARP,
            ids, shares, logits, logits.stride(0), request.experts, top_k, request.renormalize,
        )  # fmt: skip
        return ids, shares

    def run(banks: Banks, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        require_form("x", x, where, torch.float16, leading(x), request.hidden)
        x = in_whole_steps(x)
        out = x.new_empty(x.shape)
        intermediate = x.new_empty((len(x), top_k, padded(request.intermediate)))
        experts(out, intermediate, banks, x, ids.contiguous(), shares.contiguous())
        return out[:, : request.hidden].contiguous()

    return Moe(banks=experts.pack(weights), route=route, run=run)
