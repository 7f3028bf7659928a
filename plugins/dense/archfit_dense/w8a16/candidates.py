"""The tactics worth timing: core's, and a wider tile where that fills the waves better."""

from collections.abc import Sequence

from core import Device
from core.cuda.bands import BAND_ROWS
from core.cuda.sizes import divide_up
from core.cuda.weight_only import Format
from core.cuda.weight_only.tactic import Tactic
from core.ops import GemmRequest

WIDEST = Tactic("wgmma", 160, 8, 2, 1, 2, split=1, resident=1, stages=3)
"""Core leaves it out, as it may spill a few registers. A wave that it saves outweighs that."""


def candidates(fp8: Format, request: GemmRequest, device: Device, rows: int) -> Sequence[Tactic]:
    def cost(tactic: Tactic) -> int:
        blocks = tactic.blocks(request.out_features, min(rows, BAND_ROWS))
        return divide_up(blocks, tactic.slots(device)) * tactic.tokens

    ranked = fp8.candidates(request, device, rows)
    is_wider_better = device.arch == "sm_90" and cost(WIDEST) < cost(WIDEST._replace(tokens=128))
    return (*ranked, WIDEST) if is_wider_better else ranked
