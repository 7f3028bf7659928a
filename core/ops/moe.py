"""A mixture of SwiGLU experts, kept in banks: tensors whose first axis is the expert."""

from collections.abc import Callable, Iterable
from typing import Generic

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats import Field, Weight, tensors_of
from core.ops.gemm import linear, linear_workspace
from core.ops.layer_ops import ReferenceLayerOps
from core.ops.matrix import MatrixRequest, W
from core.ops.request import flag, positive

Banks = tuple[Tensor, ...]


@attrs.frozen(kw_only=True)
class MoeRequest(MatrixRequest["Moe"]):
    op = "moe"

    hidden: int = attrs.field(validator=positive)
    intermediate: int = attrs.field(validator=positive)
    experts: int = attrs.field(validator=positive)
    top_k: int = attrs.field(validator=positive)
    renormalize: bool = attrs.field(default=True, validator=flag)
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    def __attrs_post_init__(self) -> None:
        self.require_valid_format(self.hidden)
        self.require_valid_format(self.intermediate)
        if self.top_k > self.experts:
            raise ArchfitError(f"cannot route a token to {self.top_k} of {self.experts} experts")

    @property
    def bank_shapes(self) -> dict[str, tuple[int, int, int]]:
        return {
            "gate_up": (self.experts, 2 * self.intermediate, self.hidden),
            "down": (self.experts, self.hidden, self.intermediate),
        }

    @property
    def record_bytes(self) -> int:
        return sum(self.nbytes(*shape) for shape in self.bank_shapes.values())

    def fields(self, *shape: int) -> dict[str, Field]:
        if shape != self.bank_shapes["gate_up"]:
            return super().fields(*shape)
        # This bank holds two projections, and ranks never split its inputs.
        fields = MatrixRequest.fields(attrs.evolve(self, input_slices=None), *shape)
        return {
            name: attrs.evolve(f, shape=(self.experts, 2, *f.shape[2:])) if f.per_projection else f
            for name, f in fields.items()
        }


@attrs.frozen(kw_only=True, eq=False)
class MoeWeights(Generic[W]):
    gate_up: W
    down: W

    def check(self, request: MoeRequest, device: torch.device) -> None:
        for name, shape in request.bank_shapes.items():
            request.require_weight(name, getattr(self, name), device, *shape)


@attrs.frozen(kw_only=True, eq=False)
class Moe:
    """What a MoE backend builds. Its parts are separate so that a placement can move the banks."""

    banks: Banks
    """The experts, in the backend's own layout."""

    route: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Router logits [rows, experts] -> int32 ids and float32 weights, both [rows, top_k]."""

    run: Callable[[Banks, Tensor, Tensor, Tensor], Tensor]
    """Banks of any length and order, x [rows, hidden], ids and weights -> [rows, hidden].

    An id outside the banks adds nothing.
    """

    run_in_waves: Callable[[Banks, Tensor, Tensor, Tensor, Iterable[Tensor]], Tensor] | None = None
    """Optional: the same as `run`, bit for bit, on banks that are still being filled.

    The last argument yields the ids in waves. Each wave is a copy of the ids with -1 for the routes
    of the other waves. An expert belongs to one wave, and may be read only by work that is queued
    after that wave was taken. Queuing the work before taking the next wave lets it overlap that
    wave's copies.
    """

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.run(self.banks, x, *self.route(logits))


def reference_moe(request: MoeRequest, weights: MoeWeights[W], round_inputs: bool = False) -> Moe:
    record, names = type(weights.down), list(tensors_of(weights.down))

    def matrix(banks: Banks, expert: int) -> Weight:
        return record(**{name: bank[expert] for name, bank in zip(names, banks, strict=True)})

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        # A stable sort gives a tie to the lower id, which topk does not promise.
        ranked = logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
        ids, shares = ranked.indices[:, : request.top_k], ranked.values[:, : request.top_k]
        return ids.int(), shares / shares.sum(-1, keepdim=True) if request.renormalize else shares

    def run(
        banks: Banks, x: Tensor, ids: Tensor, shares: Tensor, waves: Iterable[Tensor] | None = None
    ) -> Tensor:
        gate_up, down = banks[: len(names)], banks[len(names) :]
        # Sum in top-k order, not by expert, so that the banks' order cannot affect the rounding.
        outputs = x.new_zeros((*ids.shape, x.shape[1]))
        for wave in [ids] if waves is None else waves:
            for expert in set(wave.flatten().tolist()):
                if 0 <= expert < len(down[0]):
                    rows, ranks = torch.where(wave == expert)
                    inner = linear(x[rows], matrix(gate_up, expert), round_inputs)
                    inner = ReferenceLayerOps().swiglu(inner)
                    outputs[rows, ranks] = linear(inner, matrix(down, expert), round_inputs)
        return (outputs * shares[..., None]).sum(1).to(x.dtype)

    banks = (*tensors_of(weights.gate_up).values(), *tensors_of(weights.down).values())
    return Moe(banks=banks, route=route, run=run, run_in_waves=run)


def reference_moe_workspace(request: MoeRequest) -> int:
    """Room for two copies of every route's output, and one expert's inner values for all rows."""
    hidden, inner = request.hidden, request.intermediate
    values = request.max_rows * (2 * request.top_k * hidden + 6 * inner)
    return 4 * values + linear_workspace(request, max(hidden, inner))
