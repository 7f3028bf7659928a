"""The rounding contract in float64, and how far from it a result may be. See docs/qpn.md."""

from typing import NamedTuple

import torch
from torch import Tensor

from core.formats import nibbles, tensors_of
from core.ops import Int4Weight

FLOOR = 2.0**-25
"""Half the spacing of float16's subnormals."""


class Estimate(NamedTuple):
    value: Tensor
    error: Tensor

    def rounded(self):
        """To float16."""
        return Estimate(self.value, self.error + 2**-11 * (self.value.abs() + self.error) + FLOOR)

    def require(self, found):
        """Every element within its bound, and the whole within 0.2%."""
        assert found.shape == self.value.shape
        errors = (found.double() - self.value).abs()
        assert (errors <= self.error).all(), f"{(errors / self.error).max():.3g} times the bound"
        allowed = 2e-3 * self.value.norm() + 2 * FLOOR * errors.numel() ** 0.5
        assert errors.norm() <= allowed, f"{errors.norm() / allowed:.3g} times the overall bound"


def select(weight, index):
    return Int4Weight(**{name: tensor[index] for name, tensor in tensors_of(weight).items()})


def decoded(weight):
    """h(code * scale + h(-zero * scale)). Both sums are exact in float32."""
    scales = weight.scales.float()[..., None]
    zeros = 8 if weight.zeros is None else weight.zeros.float()[..., None]
    codes = nibbles(weight.codes).unflatten(-1, (scales.shape[-2], -1))
    return (codes * scales + (-zeros * scales).half()).half().flatten(-2)


def product(x, weight):
    """Summed in float32 in any order, even by truncating, and then rounded."""
    x, matrix = x.double(), decoded(weight).double().T
    return Estimate(x @ matrix, len(matrix) * 2**-23 * (x.abs() @ matrix.abs())).rounded()


def first_stage(gate_up, x, ids):
    """The intermediate [tokens, top_k, inner]."""
    both = _routed(gate_up, x[:, None].expand(-1, ids.shape[1], -1), ids)
    (gate, up), (gate_error, up_error) = (part.chunk(2, -1) for part in both)
    value = gate * gate.sigmoid()  # whose slope is below 1.1
    silu = Estimate(value, 1.1 * gate_error + 2**-20 * (value.abs() + gate_error)).rounded()
    error = silu.error * up.abs() + (value.abs() + silu.error) * up_error
    return Estimate(value * up, error).rounded()


def second_stage(down, intermediate, ids, shares):
    """The result [tokens, hidden], from the intermediate that the first stage really wrote."""
    value, error = _routed(down, intermediate, ids)
    shares = shares.double()[..., None]
    error = error + ids.shape[1] * 2**-23 * (value.abs() + error)
    return Estimate((shares * value).sum(1), (shares.abs() * error).sum(1)).rounded()


def require_stages(weights, x, ids, shares, out, intermediate):
    first_stage(weights.gate_up, x, ids).require(intermediate)
    second_stage(weights.down, intermediate, ids, shares).require(out)


def _routed(bank, rows, ids):
    experts, outputs, _ = bank.codes.shape
    value, error = rows.new_zeros((2, *ids.shape, outputs), dtype=torch.float64)
    for expert in set(ids.flatten().tolist()) & set(range(experts)):
        chosen = ids == expert
        value[chosen], error[chosen] = product(rows[chosen], select(bank, expert))
    return Estimate(value, error)
