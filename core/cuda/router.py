"""Routing in one launch, for any MoE backend with 16-bit logits."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from core.cuda.arguments import require_form
from core.cuda.compiler import VALUES, Defines
from core.cuda.kernel import Kernel
from core.cuda.sizes import WARP
from core.device import Device
from core.ops import MoeRequest

_MAX_EXPERTS = 8192  # one warp holds them all


class Router:
    """A `Moe.route` that does the softmax and the top-k in one kernel."""

    def __init__(self, request: MoeRequest, device: Device) -> None:
        self._request, self._device = request, device
        sizes = {"EXPERTS": request.experts, "TOP_K": request.top_k}
        defines: Defines = {"VALUE": VALUES[request.dtype], **sizes}
        self._kernel = Kernel(Path(__file__).with_suffix(".cu"), "route", device, defines=defines)

    @staticmethod
    def limits(request: MoeRequest) -> Iterator[str]:
        if request.experts > _MAX_EXPERTS:
            yield f"routes among at most {_MAX_EXPERTS} experts, not {request.experts}"

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        request, rows = self._request, len(logits) if logits.dim() else 0
        require_form("logits", logits, self._device, request.dtype, rows, request.experts)
        ids = logits.new_empty((rows, request.top_k), dtype=torch.int32)
        shares = torch.empty_like(ids, dtype=torch.float32)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        self._kernel.launch(
            rows, WARP, ids, shares, logits, logits.stride(0), request.renormalize, dependent=True
        )
        return ids, shares
