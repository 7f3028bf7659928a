"""A mixture of experts, kept in banks: tensors whose first axis is the expert."""

from collections.abc import Callable, Iterable
from typing import Generic

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats import Field, tensors_of
from core.ops.gemm import linear, linear_workspace
from core.ops.layer_ops import Activation, ReferenceLayerOps, is_gated, known_activation
from core.ops.matrix import MatrixRequest, W
from core.ops.request import flag, positive, require_tensors

Banks = tuple[Tensor, ...]

_TINY = 1e-20  # All of a token's sigmoids may underflow, and 0 / 0 would be NaN.


@attrs.frozen(kw_only=True)
class MoeRequest(MatrixRequest["Moe"]):
    op = "moe"

    hidden: int = attrs.field(validator=positive)
    intermediate: int = attrs.field(validator=positive)
    experts: int = attrs.field(validator=positive)
    top_k: int = attrs.field(validator=positive)
    renormalize: bool = attrs.field(default=True, validator=flag)
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    activation: Activation = attrs.field(default="silu", validator=known_activation)
    biases: bool = attrs.field(default=False, validator=flag)
    """Whether both of an expert's projections have a bias. A route's weight multiplies down's."""

    sigmoid_routing: bool = attrs.field(default=False, validator=flag)
    """Whether probabilities are sigmoids and not a softmax, and are ranked with a bias added."""

    expert_scales: bool = attrs.field(default=False, validator=flag)
    """Whether a route's weight is finally multiplied by a scale of its expert."""

    def __attrs_post_init__(self) -> None:
        self.require_valid_format(self.hidden)
        self.require_valid_format(self.intermediate)
        if self.top_k > self.experts:
            raise ArchfitError(f"cannot route a token to {self.top_k} of {self.experts} experts")
        # `fields` tells the banks apart by their shapes.
        if self.input_slices and len(set(self.bank_shapes.values())) == 1:
            raise ArchfitError("gateless experts with input_slices cannot be square")

    @property
    def features(self) -> frozenset[str]:
        needs = {
            self.activation: self.activation != "silu",
            "biases": self.biases,
            "sigmoid_routing": self.sigmoid_routing,
            "expert_scales": self.expert_scales,
        }
        return super().features | {feature for feature, is_needed in needs.items() if is_needed}

    @property
    def is_gated(self) -> bool:
        """If not, the bank `gate_up` has only up's rows."""
        return is_gated(self.activation)

    @property
    def bank_shapes(self) -> dict[str, tuple[int, int, int]]:
        return {
            "gate_up": (self.experts, (1 + self.is_gated) * self.intermediate, self.hidden),
            "down": (self.experts, self.hidden, self.intermediate),
        }

    @property
    def bias_bytes(self) -> int:
        rows = sum(experts * outputs for experts, outputs, _ in self.bank_shapes.values())
        return self.biases * rows * self.dtype.itemsize

    @property
    def record_bytes(self) -> int:
        """The size of the banks, which include any biases."""
        return sum(self.nbytes(*shape) for shape in self.bank_shapes.values()) + self.bias_bytes

    def fields(self, *shape: int) -> dict[str, Field]:
        if shape != self.bank_shapes["gate_up"]:
            return super().fields(*shape)
        # This bank holds one or two projections, and ranks never split its inputs.
        fields = MatrixRequest.fields(attrs.evolve(self, input_slices=None), *shape)
        both = (self.experts, 1 + self.is_gated)
        return {
            name: attrs.evolve(f, shape=(*both, *f.shape[2:])) if f.per_projection else f
            for name, f in fields.items()
        }


@attrs.frozen(kw_only=True, eq=False)
class MoeWeights(Generic[W]):
    gate_up: W
    down: W
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    """[experts, outputs], with `biases`. A backend keeps them in its banks."""

    selection_bias: Tensor | None = None
    """float32 [experts], with `sigmoid_routing`. It moves the choice, and not the weights."""

    expert_scales: Tensor | None = None
    """float32 [experts]"""

    def check(self, request: MoeRequest, device: torch.device) -> None:
        for name, shape in request.bank_shapes.items():
            request.require_weight(name, getattr(self, name), device, *shape)
            bias = (getattr(self, f"{name}_bias"), shape[:2] if request.biases else None)
            require_tensors(device, None, **{f"{name}_bias": bias})
        each = (request.experts,)
        require_tensors(
            device,
            torch.float32,
            selection_bias=(self.selection_bias, each if request.sigmoid_routing else None),
            expert_scales=(self.expert_scales, each if request.expert_scales else None),
        )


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

    # The closures must not hold `weights`, whose banks a placement moves off the device.
    selection_bias, scales = weights.selection_bias, weights.expert_scales

    def project(x: Tensor, banks: Banks, expert: int) -> Tensor:
        """`banks` are one projection's: those of its record, and then any bias."""
        matrix = record(**{name: bank[expert] for name, bank in zip(names, banks, strict=False)})
        y = linear(x, matrix, round_inputs)
        return y + banks[-1][expert].to(y.dtype) if request.biases else y

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if request.sigmoid_routing else logits.float().softmax(-1)
        ranked = scores if selection_bias is None else scores + selection_bias
        # A stable sort gives a tie to the lower id, which topk does not promise.
        ids = ranked.argsort(dim=-1, descending=True, stable=True)[:, : request.top_k]
        shares = scores.gather(1, ids)
        if request.renormalize:
            shares /= shares.sum(-1, keepdim=True) + _TINY
        return ids.int(), shares if scales is None else shares * scales[ids]

    def run(
        banks: Banks, x: Tensor, ids: Tensor, shares: Tensor, waves: Iterable[Tensor] | None = None
    ) -> Tensor:
        gate_up, down = banks[: len(banks) // 2], banks[len(banks) // 2 :]
        # Sum in top-k order, not by expert, so that the banks' order cannot affect the rounding.
        outputs = x.new_zeros((*ids.shape, x.shape[1]))
        for wave in [ids] if waves is None else waves:
            for expert in set(wave.flatten().tolist()):
                if 0 <= expert < len(down[0]):
                    rows, ranks = torch.where(wave == expert)
                    inner = project(x[rows], gate_up, expert)
                    inner = ReferenceLayerOps().activate(inner, request.activation)
                    outputs[rows, ranks] = project(inner, down, expert)
        return (outputs * shares[..., None]).sum(1).to(x.dtype)

    banks = tuple(
        bank
        for matrix, bias in [
            (weights.gate_up, weights.gate_up_bias),
            (weights.down, weights.down_bias),
        ]
        for bank in (*tensors_of(matrix).values(), bias)
        if bank is not None
    )
    return Moe(banks=banks, route=route, run=run, run_in_waves=run)


def reference_moe_workspace(request: MoeRequest) -> int:
    """Room for two copies of every route's output, and one expert's inner values for all rows."""
    hidden, inner = request.hidden, request.intermediate
    values = request.max_rows * (2 * request.top_k * hidden + 6 * inner)
    return 4 * values + linear_workspace(request, max(hidden, inner))
