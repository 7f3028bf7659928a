"""The path for many tokens: sort the routes by expert, multiply in groups, and add them up."""

from torch import Tensor

from archfit_moe_fused.call import Bank, Call
from archfit_moe_fused.layout import PANEL_ROWS
from archfit_moe_fused.sources import kernel_for
from archfit_moe_fused.tiles import Tile
from core import Device
from core.cuda.compiler import macros_of
from core.cuda.routes import Combiner, Sorter
from core.cuda.sizes import WARP
from core.ops import MoeRequest


class Grouped:
    def __init__(self, request: MoeRequest, device: Device, tile: Tile) -> None:
        self._tile = tile
        self._blocks = device.multiprocessors * tile.resident
        shared = tile.shared_bytes(device)
        self._product = kernel_for(
            request,
            device,
            "grouped",
            shared,
            SHARED=shared,
            TOP_K=request.top_k,
            **macros_of(tile),
        )
        self._sort = Sorter(device, tile.tokens, tile.granule)
        self._combine = Combiner(request, device)

    def __call__(self, call: Call) -> None:
        intermediate, out = call.intermediate, call.out
        outputs = intermediate.new_empty((len(intermediate), call.down.panels * PANEL_ROWS))
        for wave in call.waves:
            order, groups = self._sort(wave, call.experts)
            self._multiply(call.gate_up, order, groups, call.x, intermediate, is_down=False)
            self._multiply(call.down, order, groups, intermediate, outputs, is_down=True)
        self._combine(out, outputs, call.ids, call.shares, call.experts)

    def _multiply(
        self, bank: Bank, order: Tensor, groups: Tensor, x: Tensor, out: Tensor, is_down: bool
    ) -> None:
        tile = self._tile
        self._product.launch(
            self._blocks, (4 * tile.panels + tile.producer_warps) * WARP,
            *bank, groups, len(groups), order, x, x.stride(0), x.shape[1],
            is_down, out, dependent=True,
        )  # fmt: skip
