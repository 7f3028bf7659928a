"""A mixture of SwiGLU experts, kept in banks: tensors whose first axis is the expert."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.ops.gemm import linear
from core.ops.layer_ops import ReferenceLayerOps
from core.ops.request import Request, positive
from core.ops.weights import DenseWeight, require_tensors

Banks = tuple[Tensor, ...]


@attrs.frozen(kw_only=True)
class MoeRequest(Request):
    op = "moe"

    hidden: int = attrs.field(validator=positive)
    intermediate: int = attrs.field(validator=positive)
    experts: int = attrs.field(validator=positive)
    top_k: int = attrs.field(validator=positive)
    renormalize: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""

    format: str = "dense"

    def __attrs_post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ArchfitError(f"cannot route a token to {self.top_k} of {self.experts} experts")

    @property
    def weight_format(self) -> str:
        return self.format


@attrs.frozen(kw_only=True, eq=False)
class MoeWeights:
    gate_up: DenseWeight
    down: DenseWeight

    def check(self, request: MoeRequest, device: torch.device) -> None:
        experts, hidden, inner = request.experts, request.hidden, request.intermediate
        require_tensors(
            device,
            request.dtype,
            gate_up=(self.gate_up.values, (experts, 2 * inner, hidden)),
            down=(self.down.values, (experts, hidden, inner)),
        )


@attrs.frozen(kw_only=True, eq=False)
class Moe:
    """What a MoE backend builds. Its parts stay apart so that banks can be moved about."""

    banks: Banks
    """The experts, in the backend's own layout."""

    route: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Router logits [rows, experts] -> int32 ids and float32 weights, both [rows, top_k]."""

    run: Callable[[Banks, Tensor, Tensor, Tensor], Tensor]
    """Banks of any length and order, x [rows, hidden], ids and weights -> [rows, hidden].

    An id outside the banks adds nothing.
    """

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.run(self.banks, x, *self.route(logits))


def reference_moe(request: MoeRequest, weights: MoeWeights) -> Moe:
    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        # A stable sort gives a tie to the lower id, which topk does not promise.
        ranked = logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
        ids, shares = ranked.indices[:, : request.top_k], ranked.values[:, : request.top_k]
        return ids.int(), shares / shares.sum(-1, keepdim=True) if request.renormalize else shares

    return Moe(banks=(weights.gate_up.values, weights.down.values), route=route, run=_run_experts)


def _run_experts(banks: Banks, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    gate_up, down = banks
    # Summing by rank, and not by expert, keeps the banks' order out of the rounding.
    outputs = x.new_zeros((*ids.shape, x.shape[1]))
    for expert in set(ids.flatten().tolist()):
        if 0 <= expert < len(down):
            rows, ranks = torch.where(ids == expert)
            inner = ReferenceLayerOps().swiglu(linear(x[rows], gate_up[expert]))
            outputs[rows, ranks] = linear(inner, down[expert])
    return (outputs * shares[..., None]).sum(1).to(x.dtype)


def reference_moe_workspace(request: MoeRequest) -> int:
    """Every route's output twice over, and one expert's inner values for all rows."""
    return 4 * request.max_rows * (2 * request.top_k * request.hidden + 6 * request.intermediate)
