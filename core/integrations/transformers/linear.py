"""`nn.Linear` on a GEMM backend."""

from torch import Tensor, nn

from core import ops
from core.errors import ArchfitError
from core.integrations.transformers.operation import Operation, by_rows, rows_of
from core.integrations.transformers.replaced import Packed, Replaced, become
from core.integrations.transformers.site import Matrices, Place, Site, Unsuitable, dtype_of
from core.selection.selection import Selection


def site_of(module: nn.Module, place: Place) -> Site | None:
    if not isinstance(module, nn.Linear):
        return None
    if type(module).forward is not nn.Linear.forward or "weight" not in module._parameters:
        raise Unsuitable(f"{type(module).__name__} is not a plain nn.Linear")
    outputs, inputs = module.weight.shape
    request = ops.GemmRequest(
        in_features=inputs,
        out_features=outputs,
        bias=module.bias is not None,
        dtype=dtype_of(*module.parameters()),
        max_rows=place.max_rows,
    )
    return Site(module=module, request=request, install=_install)


class _Linear(Replaced):
    def forward(self, input: Tensor) -> Tensor:
        self.require_unchanged()
        return self.operation(self.operation.accept(input))


class _PackedLinear(Packed, _Linear):
    pass


def _install(
    module: nn.Linear, request: ops.GemmRequest, selection: Selection, matrices: Matrices
) -> None:
    weight = matrices["weight"] if matrices else ops.DenseWeight(module.weight.detach())
    bias = module.bias.detach() if request.bias else None
    gemm = selection.build(request, ops.GemmWeights(weight, bias=bias))
    inputs, outputs, most = request.in_features, request.out_features, request.max_rows

    def run(x: Tensor) -> Tensor:
        if x.shape[-1] != inputs:
            raise ArchfitError(f"this layer takes {inputs} inputs, not {x.shape[-1]}")
        return by_rows(gemm, most, rows_of(x, inputs)).contiguous().view(*x.shape[:-1], outputs)

    mixin = _PackedLinear if matrices else _Linear
    become(module, mixin, Operation(run, outputs, request, selection), "weight", "bias")
