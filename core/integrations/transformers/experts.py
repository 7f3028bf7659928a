"""A layer's experts on a MoE backend, through transformers' registry. Its router stays."""

import contextlib
import copy
import threading
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from core import ops
from core.errors import ArchfitError
from core.integrations.transformers.operation import Operation, by_rows, rows_of
from core.integrations.transformers.replaced import Packed, Replaced, become
from core.integrations.transformers.site import (
    Matrices,
    Place,
    Site,
    Unsuitable,
    agree,
    dtype_of,
    probe,
)
from core.ops.layer_ops import ReferenceLayerOps
from core.selection.selection import Selection

BANKS = {"gate_up": "gate_up_proj", "down": "down_proj"}
"""Our name for each bank -> transformers' name."""

_IMPLEMENTATION = "archfit"
_POOLS = threading.Lock()
"""Offloaded layers share slots. Without this lock another thread could refill them mid-call."""


def has_plain_banks(module: Any) -> bool:
    """Whether it holds [gate | up] and down as `MoeWeights` does, and nothing else."""
    return (
        getattr(module, "is_concatenated", False)
        and not module.is_transposed
        and {name for name, _ in module.named_parameters()} == set(BANKS.values())
    )


def site_of(module: Any, place: Place) -> Site | None:
    if not hasattr(module, "is_concatenated"):  # The registry's decorator sets this attribute.
        return None
    if not has_plain_banks(module) or getattr(module, "has_post_expert_norm", False):
        raise Unsuitable("its experts have a bias, a norm, no gate or another layout")
    experts, hidden, inner = module.down_proj.shape
    if not agree(module._apply_gate(x := probe(2 * inner)), ReferenceLayerOps().swiglu(x)):
        raise Unsuitable("its experts' activation is not silu(gate) * up")
    request = ops.MoeRequest(
        hidden=hidden,
        intermediate=inner,
        experts=experts,
        top_k=_top_k(module, place.parent),
        dtype=dtype_of(*module.parameters()),
        max_rows=place.max_rows,
    )
    return Site(module=module, request=request, install=_install)


def _top_k(module: Any, block: nn.Module) -> int:
    said = [getattr(holder, "top_k", None) for holder in (block, *block.children())]
    said += [getattr(module.config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    if (top_k := next((count for count in said if isinstance(count, int)), None)) is None:
        raise Unsuitable("nothing says how many experts a token takes")
    return top_k


def _install(
    module: Any, request: ops.MoeRequest, selection: Selection, matrices: Matrices
) -> None:
    matrices = matrices or {
        ours: ops.DenseWeight(getattr(module, theirs).detach()) for ours, theirs in BANKS.items()
    }
    moe = selection.build(
        request, ops.MoeWeights(gate_up=matrices["gate_up"], down=matrices["down"])
    )
    on_banks = partial(moe.run, moe.banks)
    turn = _POOLS if request in selection.memory.slots else contextlib.nullcontext()

    def run(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        if ids.shape[-1] != request.top_k:
            raise ArchfitError(
                f"these experts were built for {request.top_k} a token, not {ids.shape[-1]}"
            )
        routes = (rows_of(each, request.top_k) for each in (ids.int(), shares.float()))
        with turn:
            return by_rows(on_banks, request.max_rows, rows_of(x, request.hidden), *routes).view(
                x.shape
            )

    for name in BANKS.values():  # the backend keeps them in a layout of its own
        module._parameters.pop(name, None)
    # Copy the config, so that switching the model's implementation leaves these experts alone: no
    # other implementation can run them any more.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _IMPLEMENTATION
    become(module, Packed, Operation(run, request.hidden, request, selection))


def _forward(
    module: Replaced, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return module.operation(module.operation.accept(hidden_states), top_k_index, top_k_weights)


ExpertsInterface.register(_IMPLEMENTATION, _forward)
