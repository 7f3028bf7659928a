"""RMS norms as one launch, where transformers makes eight."""

import copy
import inspect
from functools import partial

from torch import Tensor, nn

from core import ops
from core.integrations.transformers.operation import Operation, by_rows, rows_of
from core.integrations.transformers.replaced import Replaced, become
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

_MOST_HEADS = 256


def site_of(module: nn.Module, place: Place) -> Site | None:
    if not type(module).__name__.endswith("RMSNorm"):
        return None
    tensors = module.state_dict(keep_vars=True)
    if list(tensors) != ["weight"] or len(inspect.signature(module.forward).parameters) != 1:
        raise Unsuitable("it is not a norm of one input by one weight")
    request = ops.LayerOpsRequest(dtype=dtype_of(tensors["weight"]), max_rows=place.max_rows)
    norm = _formula(module, tensors["weight"])
    return Site(module=module, request=request, install=partial(_install, norm))


def _formula(module: nn.Module, weight: Tensor) -> ops.Norm:
    """Find which norm the module computes, by running it on test values.

    Families differ in whether they add 1 to the weight, and a few in more than that.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if isinstance(eps, float) and weight.dim() == 1:
        x = probe(len(weight))
        gain, stand_in = x[4].flip(0), copy.copy(module)
        vars(stand_in)["_parameters"] = {"weight": gain}
        found = type(module).forward(stand_in, x)  # This bypasses the caller's hooks.
        for norm in (ops.Norm(eps), ops.Norm(eps, offset=1.0)):
            if agree(found, ReferenceLayerOps().norm(x, gain, norm)):
                return norm
    raise Unsuitable("it does not compute x / sqrt(mean(x^2) + eps) * (0 or 1 + weight)")


class _Norm(Replaced):
    def forward(self, hidden_states: Tensor) -> Tensor:
        # The family's own code decides the result's dtype.
        if hidden_states.dtype != self.operation.dtype:
            out: Tensor = super().forward(hidden_states)
            return out
        self.require_unchanged()
        return self.operation(self.operation.accept(hidden_states))


def _install(
    norm: ops.Norm,
    module: nn.Module,
    request: ops.LayerOpsRequest,
    selection: Selection,
    _: Matrices,
) -> None:
    gain = module.get_parameter("weight").detach()
    normed, width = partial(selection.build(request).norm, weight=gain, norm=norm), len(gain)

    def run(x: Tensor) -> Tensor:
        # A token's heads are one row, so that a long prompt is not cut into many launches.
        heads = [x.shape[2]] if x.dim() == 4 and x.shape[2] <= _MOST_HEADS else []
        return by_rows(normed, request.max_rows, rows_of(x, *heads, width)).view(x.shape)

    become(module, _Norm, Operation(run, width, request, selection), "weight")
