"""The path for many tokens: sort the routes by expert, multiply in groups, and add them up."""

from torch import Tensor

from archfit_moe_fused.call import Bank, Call
from archfit_moe_fused.layout import PANEL_ROWS
from archfit_moe_fused.sources import kernel_for, plain_kernel
from archfit_moe_fused.tiles import Tile
from core import Device
from core.cuda.arguments import PIECE_VALUES
from core.cuda.compiler import VALUES, macros_of
from core.cuda.sizes import WARP, divide_up
from core.ops import MoeRequest

_SORT_THREADS, _COMBINE_THREADS = 1024, 128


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
        self._sort = plain_kernel(device, "sort", SORT_THREADS=_SORT_THREADS)
        self._combine = plain_kernel(
            device,
            "combine",
            VALUE=VALUES[request.dtype],
            TOP_K=request.top_k,
            THREADS=_COMBINE_THREADS,
        )

    def __call__(self, call: Call) -> None:
        intermediate, out = call.intermediate, call.out
        outputs = intermediate.new_empty((len(intermediate), call.down.panels * PANEL_ROWS))
        for wave in call.waves:
            order, groups = self._sorted(wave, call.experts)
            self._multiply(call.gate_up, order, groups, call.x, intermediate, is_down=False)
            self._multiply(call.down, order, groups, intermediate, outputs, is_down=True)
        pieces = out.shape[1] // PIECE_VALUES
        self._combine.launch(
            (len(out), divide_up(pieces, _COMBINE_THREADS)), _COMBINE_THREADS,
            out, pieces, outputs, outputs.shape[1] // PIECE_VALUES,
            call.ids, call.shares, call.experts, dependent=True,
        )  # fmt: skip

    def _sorted(self, ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
        routes, tile = ids.numel(), self._tile
        max_groups = min(routes, experts + routes // tile.tokens)
        order, groups = ids.new_empty(routes), ids.new_empty((max_groups, 4))
        blocks = min(1 << (routes // _SORT_THREADS // 2).bit_length(), 32)
        self._sort.launch(
            blocks, _SORT_THREADS,
            order, groups, max_groups, ids, routes, experts, tile.tokens, tile.granule,
            dependent=True,
        )  # fmt: skip
        return order, groups

    def _multiply(
        self, bank: Bank, order: Tensor, groups: Tensor, x: Tensor, out: Tensor, is_down: bool
    ) -> None:
        tile = self._tile
        self._product.launch(
            self._blocks, (4 * tile.panels + tile.producer_warps) * WARP,
            *bank, groups, len(groups), order, x, x.stride(0), x.shape[1],
            is_down, out, dependent=True,
        )  # fmt: skip
