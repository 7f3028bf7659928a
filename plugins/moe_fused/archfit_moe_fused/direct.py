"""The decode path: two launches, in which every route reads its own expert."""

from archfit_moe_fused.call import Call
from archfit_moe_fused.layout import PANEL_TILES
from archfit_moe_fused.sources import kernel_for
from archfit_moe_fused.tiles import Split
from core import Device
from core.cuda import Kernel
from core.cuda.compiler import macros_of
from core.cuda.sizes import WARP
from core.ops import MoeRequest


class Direct:
    def __init__(self, request: MoeRequest, device: Device, gate_up: Split, down: Split) -> None:
        def stage(split: Split, is_down: bool) -> tuple[Kernel, int]:
            macros = {"DOWN": is_down, "TOP_K": request.top_k, **macros_of(split)}
            return kernel_for(request, device, "direct", **macros), split.warps * WARP

        self._stages = stage(gate_up, is_down=False), stage(down, is_down=True)

    def __call__(self, call: Call) -> None:
        # Wait for every wave, since down needs all of a token's experts at once.
        for _ in call.waves:
            pass
        steps = (call.gate_up, call.x, call.intermediate), (call.down, call.intermediate, call.out)
        for (kernel, threads), (bank, x, out) in zip(self._stages, steps, strict=True):
            kernel.launch(
                (bank.panels * PANEL_TILES, len(out)), threads, *bank, call.experts,
                call.ids, call.shares, x, x.stride(0), x.shape[1], out, out.shape[1],
                dependent=True,
            )  # fmt: skip
