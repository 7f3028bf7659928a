"""The two-stage MoE operator, which writes into buffers that its caller owns."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from archfit_awq_qpn.qpn import checks, sizes
from archfit_awq_qpn.qpn.packing import pack
from archfit_awq_qpn.qpn.sizes import MAX_WARPS, PARTIAL_BYTES, PASS_ROWS, STEP
from core import ArchfitError, Device
from core.cuda import Kernel
from core.cuda.arguments import home_of, require_form
from core.cuda.sizes import WARP, divide_up
from core.ops import Int4Weight, MoeRequest, MoeWeights

Banks = tuple[Tensor, ...]

_SOURCE = Path(__file__).with_name("experts.cu")
_THREADS = 256  # for the kernels that sort and sum
_W13_READERS = {
    (4, "cooperative"): "ScalarReader",  # a lane's record is one aligned word already
    (4, "scalar"): "ScalarReader",
    (3, "cooperative"): "CooperativeReader",
    (3, "scalar"): "ScalarReader",
}


class _Rows(NamedTuple):
    """The arguments whose first axis is the token."""

    out: Tensor
    intermediate: Tensor
    x: Tensor
    ids: Tensor
    shares: Tensor


class Experts:
    """The kernels for one shape of layer. It holds no weights."""

    def __init__(
        self,
        request: MoeRequest,
        device: Device,
        metadata_bytes: int = 4,
        w13_reader: str = "cooperative",
    ) -> None:
        if (variant := (metadata_bytes, w13_reader)) not in _W13_READERS:
            raise ArchfitError(f"{variant} is none of the layouts and readers {[*_W13_READERS]}")
        checks.require_request(request)
        self._request, self._device, self._metadata_bytes = request, device, metadata_bytes
        self._w13, self._w2 = sizes.moe_tilings(request)
        self._slots = min(request.top_k, MAX_WARPS)  # a token's routes that W2 runs side by side
        self._w13_parts = self._w13.parts()
        self._w2_parts = self._w2.parts(MAX_WARPS // self._slots)

        defines: dict[str, int | str] = {"RECORD_BYTES": metadata_bytes}
        defines["W13_READER"] = _W13_READERS[variant]
        partials = {
            "w13": self._w13_parts,
            "w2": self._w2_parts,
            "w2_and_sum": self._slots * self._w2_parts,
            "sum_routes": 0,
            "sort_routes": 0,
        }
        self._kernels = {
            name: Kernel(_SOURCE, name, device, defines=defines, shared=count * PARTIAL_BYTES)
            for name, count in partials.items()
        }

    def pack(self, weights: MoeWeights[Int4Weight]) -> Banks:
        """Return W13's codes and metadata, followed by W2's."""
        weights.check(self._request, home_of(self._device))
        return (
            *pack(weights.gate_up, self._w13, self._device, self._metadata_bytes, interleaved=True),
            *pack(weights.down, self._w2, self._device, self._metadata_bytes),
        )

    def __call__(
        self,
        out: Tensor,
        intermediate: Tensor,
        banks: Banks,
        x: Tensor,
        ids: Tensor,
        shares: Tensor,
    ) -> None:
        """Fills `out` [tokens, hidden] and `intermediate` [tokens, top_k, intermediate].

        x is [tokens, hidden], and ids and shares are [tokens, top_k]. Both widths are the
        request's, rounded up to a multiple of 32, and x has zeros in that padding.
        """
        rows = _Rows(out, intermediate, x, ids, shares)
        self._check(banks, rows)
        most = sizes.MAX_ROUTES // self._request.top_k
        for first in range(0, len(x), most):
            self._launch(banks, _Rows(*(tensor[first : first + most] for tensor in rows)))

    def _launch(self, banks: Banks, rows: _Rows) -> None:
        out, intermediate, x, ids, shares = rows
        (tokens, top_k), routes, experts = ids.shape, ids.numel(), len(banks[0])
        w13 = (banks[0], banks[1], self._w13.steps, self._w13.groups, experts)
        w2 = (banks[2], banks[3], self._w2.steps, self._w2.groups, experts)
        # With fewer routes, too few share an expert for sorting to repay its two extra launches.
        order = self._sorted(ids) if tokens > 1 and 2 * routes > self._request.experts else None
        windows = routes if order is None else divide_up(routes, PASS_ROWS)

        self._kernels["w13"].launch(
            (self._w13.tiles, windows), self._w13_parts * WARP,
            intermediate, x, ids, order, routes, top_k, *w13,
        )  # fmt: skip
        if order is None:
            self._kernels["w2_and_sum"].launch(
                (self._w2.tiles, tokens), self._slots * self._w2_parts * WARP,
                out, intermediate, ids, shares, top_k, self._w2_parts, *w2,
            )  # fmt: skip
            return
        outputs, pairs = out.new_empty((routes, out.shape[1])), out.shape[1] // 2
        self._kernels["w2"].launch(
            (self._w2.tiles, windows), self._w2_parts * WARP,
            outputs, intermediate, ids, order, routes, *w2,
        )  # fmt: skip
        self._kernels["sum_routes"].launch(
            (divide_up(pairs, _THREADS), tokens), _THREADS,
            out, outputs, ids, shares, top_k, pairs, experts,
        )  # fmt: skip

    def _sorted(self, ids: Tensor) -> Tensor:
        order = ids.new_empty(ids.numel())
        blocks = divide_up(len(order), _THREADS // WARP)
        self._kernels["sort_routes"].launch(blocks, _THREADS, order, ids, len(order))
        return order

    def _check(self, banks: Banks, rows: _Rows) -> None:
        if len(banks) != 4:
            raise ArchfitError(f"the banks are 4 tensors, not {len(banks)}")
        if {*banks[1].shape[-1:], *banks[3].shape[-1:]} == {3, 4}:
            raise ArchfitError(
                f"the metadata has mixed layouts: records of {banks[1].shape[-1]} bytes for W13, "
                f"and of {banks[3].shape[-1]} for W2"
            )
        w13, w2, size = self._w13, self._w2, self._metadata_bytes
        tokens, experts = checks.leading(rows.x), checks.leading(banks[0])
        wide, routes = (tokens, w13.steps * STEP), (tokens, self._request.top_k)
        expected = {  # with the dtype, the shape and the alignment
            "x": (rows.x, torch.float16, wide, 16),
            "ids": (rows.ids, torch.int32, routes, 4),
            "shares": (rows.shares, torch.float32, routes, 4),
            "W13's codes": (banks[0], torch.int32, (experts, *w13.codes), 16),
            "W13's metadata": (banks[1], torch.uint8, (experts, *w13.metadata(size)), 4),
            "W2's codes": (banks[2], torch.int32, (experts, *w2.codes), 16),
            "W2's metadata": (banks[3], torch.uint8, (experts, *w2.metadata(size)), 4),
            "out": (rows.out, torch.float16, wide, 16),
            "intermediate": (rows.intermediate, torch.float16, (*routes, w2.steps * STEP), 16),
        }
        for name, (tensor, dtype, shape, alignment) in expected.items():
            require_form(name, tensor, self._device, dtype, *shape)
            checks.require_aligned(name, tensor, alignment)
        tensors = {name: tensor for name, (tensor, *_) in expected.items()}
        for written in ("out", "intermediate"):
            checks.require_no_overlap(written, tensors)
