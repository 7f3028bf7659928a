"""The decode path: two launches, in which every route reads its own expert."""

from collections.abc import Iterable

from torch import Tensor

from archfit_moe_fused.layout import PANEL_TILES
from archfit_moe_fused.packing import Bank
from archfit_moe_fused.sources import WARP, kernel_for, macros_of
from archfit_moe_fused.tiles import Split
from core import Device
from core.ops import MoeRequest


class Direct:
    def __init__(self, request: MoeRequest, device: Device, gate_up: Split, down: Split) -> None:
        self._threads = gate_up.warps * WARP, down.warps * WARP
        self._kernels = [
            kernel_for(request, device, "direct", DOWN=i, TOP_K=request.top_k, **macros_of(split))
            for i, split in enumerate((gate_up, down))
        ]

    def __call__(
        self,
        banks: tuple[Bank, Bank],
        x: Tensor,
        ids: Tensor,
        shares: Tensor,
        waves: Iterable[Tensor],
        inner: Tensor,
        out: Tensor,
    ) -> None:
        for _ in waves:  # down needs all of a token's experts at once
            pass
        steps = zip(self._kernels, self._threads, banks, (x, inner), (inner, out), strict=True)
        for kernel, threads, bank, source, result in steps:
            kernel.launch(
                (bank.panels * PANEL_TILES, len(result)), threads, *bank, len(bank.weights),
                ids, shares, source, source.stride(0), source.shape[1], result, result.shape[1],
                dependent=True,
            )  # fmt: skip
