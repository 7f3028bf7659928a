"""The two-stage MoE operator, which writes into buffers that its caller owns."""

from collections.abc import Iterable

import torch
from torch import Tensor

from core.cuda.arguments import home_of, require_form
from core.cuda.qpn import checks
from core.cuda.qpn.layout import MAX_PARTS, STEP, moe_layouts
from core.cuda.qpn.packing import pack
from core.cuda.qpn.paths import OWN_READER, Call, Direct, Grouped, Stage, side_by_side
from core.device import Device
from core.errors import ArchfitError
from core.formats import Weight
from core.ops.moe import Banks, MoeRequest, MoeWeights

_VARIANTS = [(size, reader) for size in (4, 3) for reader in ("cooperative", "scalar")]


class Experts:
    """The kernels for one shape of layer. It holds no weights. The options are int4's."""

    def __init__(
        self,
        request: MoeRequest,
        device: Device,
        metadata_bytes: int = 4,
        w13_reader: str = "cooperative",
    ) -> None:
        if (variant := (metadata_bytes, w13_reader)) not in _VARIANTS:
            raise ArchfitError(f"{variant} is none of the layouts and readers {_VARIANTS}")
        checks.require_request(request, device)
        self._request, self._device = request, device
        self._w13, self._w2 = w13, w2 = moe_layouts(request, metadata_bytes)
        self._specs = {
            f"{matrix}'s {name}": spec
            for matrix, layout in (("W13", w13), ("W2", w2))
            for name, spec in layout.specs.items()
        }
        # Any other record is one aligned load for a lane already.
        cooperates = (w13.decoder.record_bytes, w13_reader) == (3, "cooperative")
        stages = (
            Stage(w13, w13.parts(), "CooperativeReader" if cooperates else OWN_READER),
            Stage(w2, w2.parts(MAX_PARTS // side_by_side(request))),
        )
        self._direct = Direct(request, device, *stages)
        self._grouped = Grouped(request, device, *stages)

    def pack(self, weights: MoeWeights[Weight]) -> Banks:
        """Return W13's codes, and any metadata, scales and biases, followed by W2's."""
        request, device = self._request, self._device
        weights.check(request, home_of(device))
        w13 = pack(weights.gate_up, self._w13, device, weights.gate_up_bias, request.is_gated)
        return *w13.values(), *pack(weights.down, self._w2, device, weights.down_bias).values()

    def __call__(
        self,
        out: Tensor,
        intermediate: Tensor,
        banks: Banks,
        x: Tensor,
        ids: Tensor,
        shares: Tensor,
        waves: Iterable[Tensor] | None = None,
    ) -> None:
        """Fill `out` [tokens, hidden] and `intermediate` [tokens, top_k, intermediate].

        x is [tokens, hidden], and ids and shares are [tokens, top_k]. Both widths are the
        request's, rounded up to a multiple of 32, and x has zeros in that padding. `waves` are
        those of `Moe.run_in_waves`.
        """
        self._check(out, intermediate, banks, x, ids, shares)
        if not len(x):
            return
        half = len(banks) // 2
        matrices = (
            layout.arguments(dict(zip(layout.specs, own, strict=True)))
            for layout, own in ((self._w13, banks[:half]), (self._w2, banks[half:]))
        )
        call = Call(out, intermediate, x, ids, shares, len(banks[0]), *matrices)
        # With fewer routes, too few share an expert for sorting to repay its extra launches.
        if waves is None and (len(x) == 1 or 2 * ids.numel() <= self._request.experts):
            self._direct(call)
        else:
            self._grouped(call, [ids] if waves is None else waves)

    def _check(
        self, out: Tensor, inner: Tensor, banks: Banks, x: Tensor, ids: Tensor, shares: Tensor
    ) -> None:
        if len(banks) != len(self._specs):
            raise ArchfitError(f"the banks are {len(self._specs)} tensors, not {len(banks)}")
        named = dict(zip(self._specs, banks, strict=True))
        sizes = [size for name in named if "metadata" in name for size in named[name].shape[-1:]]
        if set(sizes) == {3, 4}:
            raise ArchfitError(
                f"the metadata has mixed layouts: records of {sizes[0]} bytes for W13, "
                f"and of {sizes[1]} for W2"
            )
        tokens, experts = checks.leading(x), checks.leading(banks[0])
        wide, routes = (tokens, self._w13.steps * STEP), (tokens, self._request.top_k)
        expected = {  # with the dtype, the shape and the alignment
            "x": (x, torch.float16, wide, 16),
            "ids": (ids, torch.int32, routes, 4),
            "shares": (shares, torch.float32, routes, 4),
            **{
                name: (named[name], dtype, (experts, *shape), 16 if "codes" in name else 4)
                for name, (dtype, shape) in self._specs.items()
            },
            "out": (out, torch.float16, wide, 16),
            "intermediate": (inner, torch.float16, (*routes, self._w2.steps * STEP), 16),
        }
        for name, (tensor, dtype, shape, alignment) in expected.items():
            require_form(name, tensor, self._device, dtype, *shape)
            checks.require_aligned(name, tensor, alignment)
        tensors = {name: tensor for name, (tensor, *_) in expected.items()}
        for written in ("out", "intermediate"):
            checks.require_no_overlap(written, tensors)
