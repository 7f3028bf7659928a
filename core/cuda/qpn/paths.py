"""The two ways through a layer of experts. They give the same bits."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from core.cuda.kernel import Argument, Kernel
from core.cuda.qpn.layout import MAX_PARTS, Layout
from core.cuda.qpn.sizes import ROW_BYTES
from core.cuda.routes import Combiner, Sorter
from core.cuda.sizes import WARP, divide_up
from core.device import Device
from core.ops import MoeRequest

_DIRECT, _GROUPED = (Path(__file__).with_name(name) for name in ("direct.cu", "grouped.cu"))
_GROUP_ROWS, _GROUPED_WARPS = 32, 4

OWN_READER = "Decoder::Reader"


class Stage(NamedTuple):
    """How W13 or W2 is multiplied."""

    layout: Layout
    parts: int
    reader: str = OWN_READER


class Call(NamedTuple):
    out: Tensor
    intermediate: Tensor
    x: Tensor
    ids: Tensor
    shares: Tensor
    experts: int
    """The length of the banks."""

    w13: tuple[Argument, ...]
    w2: tuple[Argument, ...]


def side_by_side(request: MoeRequest) -> int:
    """How many of a token's routes a block of the direct path takes through W2 at once."""
    return min(request.top_k, MAX_PARTS)


class Direct:
    """Each route reads its own expert: W13 with the activation, then W2 with the weighted sum."""

    def __init__(self, request: MoeRequest, device: Device, w13: Stage, w2: Stage) -> None:
        self._w13, self._w2, self._w2_warps = w13, w2, side_by_side(request) * w2.parts
        defines = {**w13.layout.decoder.defines, "ACTIVATION": request.activation}
        defines["W13_READER"] = w13.reader
        self._first, self._second = (
            Kernel(_DIRECT, name, device, defines=defines, shared=warps * ROW_BYTES)
            for name, warps in (("w13", w13.parts), ("w2_and_sum", self._w2_warps))
        )

    def __call__(self, call: Call) -> None:
        w13, w2, (tokens, top_k) = self._w13, self._w2, call.ids.shape
        self._first.launch(
            (w13.layout.tiles, tokens * top_k), w13.parts * WARP,
            call.intermediate, call.x, call.ids, top_k, call.experts, *call.w13,
        )  # fmt: skip
        self._second.launch(
            (w2.layout.tiles, tokens), self._w2_warps * WARP,
            call.out, call.intermediate, call.ids, call.shares, top_k, w2.parts, call.experts,
            *call.w2,
        )  # fmt: skip


class Grouped:
    """Routes are sorted by expert, so that a decoded weight serves up to 32 of them."""

    def __init__(self, request: MoeRequest, device: Device, w13: Stage, w2: Stage) -> None:
        self._w13, self._w2 = w13, w2
        # A full group is the cheapest by the route, so only an expert's last one is smaller.
        self._sort = Sorter(device, _GROUP_ROWS, granule=_GROUP_ROWS)
        self._combine = Combiner(request, device)
        defines = {**w13.layout.decoder.defines, "ACTIVATION": request.activation}
        defines |= {"GROUP_ROWS": _GROUP_ROWS, "WARPS": _GROUPED_WARPS}
        shared = _GROUPED_WARPS * _GROUP_ROWS * ROW_BYTES
        self._first, self._second = (
            Kernel(_GROUPED, "grouped", device, defines=defines | {"READER": reader}, shared=shared)
            for reader in (w13.reader, w2.reader)
        )

    def __call__(self, call: Call, waves: Iterable[Tensor]) -> None:
        w13, w2, top_k = self._w13, self._w2, call.ids.shape[1]
        inner = call.intermediate.zero_()  # No group has the routes that are outside the banks.
        outputs = call.out.new_empty((call.ids.numel(), call.out.shape[1]))
        for wave in waves:
            order, groups = self._sort(wave.contiguous(), call.experts)
            self._first.launch(
                _blocks(w13, groups), _GROUPED_WARPS * WARP,
                inner, True, call.x, top_k, order, groups, w13.parts, *call.w13,
            )  # fmt: skip
            self._second.launch(
                _blocks(w2, groups), _GROUPED_WARPS * WARP,
                outputs, False, inner, 1, order, groups, w2.parts, *call.w2,
            )  # fmt: skip
        self._combine(call.out, outputs, call.ids, call.shares, call.experts)


def _blocks(stage: Stage, groups: Tensor) -> int:
    return len(groups) * divide_up(stage.layout.tiles, _GROUPED_WARPS)
