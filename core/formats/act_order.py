"""Int4 in activation order: an index says which group each input belongs to."""

import itertools

import attrs
import torch
from torch import Tensor

from core.errors import ArchfitError
from core.formats.base import Field, Variant, Weight, WeightFormat, nibbles, tensors_of
from core.formats.int4 import INT4, Int4Weight

_SORTED_AT_ONCE = 2**23  # codes
SORTING_BYTES = 6 * _SORTED_AT_ONCE
"""The most that `sort_by_group` holds besides the record and its result."""


@attrs.frozen(kw_only=True, eq=False)
class ActOrderWeight(Weight):
    """The tensors of an `Int4Weight`, but the members of a group may lie anywhere in a row.

    A rank's slice of the inputs has an uneven part of every group, and so has all their scales.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None

    g_idx: Tensor
    """int32 [projections, inputs]: each input's group. The projections share the rows equally.

    There is one, except in a bank of gate and up.
    """

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        outputs, projections = self.codes.shape[-2], self.g_idx.shape[-2]
        owners = torch.arange(outputs, device=self.codes.device)[rows] // (outputs // projections)
        values = nibbles(self.codes[..., rows, :]).float()
        groups = self.g_idx.long()[..., owners, :]
        values -= 8 if self.zeros is None else self.zeros[..., rows, :].gather(-1, groups)
        return values.mul_(self.scales[..., rows, :].gather(-1, groups))

    def sort_by_group(
        self, inputs: int, group_size: int, rows: Tensor | None = None
    ) -> tuple[Int4Weight, Tensor]:
        """Return a plain int4 matrix or bank, and the input that each of its columns takes.

        It has that many `inputs`. Each of our groups fills whole groups of `group_size`, and what
        is left over has weights of 0. `rows` picks its rows from ours, for each expert of a bank.
        """
        *experts, outputs, _ = self.codes.shape
        if rows is None:
            rows = torch.arange(outputs, device=self.codes.device).expand(*experts, -1)
        columns, groups = self._columns(inputs, group_size)
        by_group = (*rows.shape, inputs // group_size)
        result = Int4Weight(
            codes=self.codes.new_empty((*rows.shape, inputs // 2)),
            scales=self.scales.new_empty(by_group),
            zeros=None if self.zeros is None else self.zeros.new_empty(by_group),
        )
        is_padding, columns = columns < 0, columns.clamp(min=0)
        step = max(1, _SORTED_AT_ONCE // inputs)
        matrices = itertools.product(*map(range, experts))
        for at, first in itertools.product(matrices, range(0, rows.shape[-1], step)):
            into: tuple[int | slice, ...] = (*at, slice(first, first + step))
            taken = {name: getattr(self, name)[at][rows[into]] for name in tensors_of(result)}
            result.scales[into] = taken["scales"][:, groups[at]]
            padding: Tensor | int = 8
            if result.zeros is not None:
                result.zeros[into] = zeros = taken["zeros"][:, groups[at]]
                padding = zeros.repeat_interleave(group_size, 1)
            codes = torch.where(is_padding[at], padding, nibbles(taken["codes"])[:, columns[at]])
            result.codes[into] = codes[:, 0::2] | codes[:, 1::2] << 4
        return result, columns

    def _columns(self, inputs: int, group_size: int) -> tuple[Tensor, Tensor]:
        """Each sorted column's input, or -1 for padding, and our group for each sorted group."""
        g_idx, groups = self.g_idx[..., 0, :].long(), self.scales.shape[-1]
        if (self.g_idx != self.g_idx[..., :1, :]).any():
            raise ArchfitError(
                "an expert's gate and up projections differ in their activation order (g_idx), "
                "which only the reference can run: force moe=reference"
            )
        sizes = group_sizes(g_idx, groups)
        gaps = -sizes % group_size
        if (sizes.sum(-1) < g_idx.shape[-1]).any() or ((sizes + gaps).sum(-1) > inputs).any():
            raise ArchfitError(f"g_idx does not divide the inputs among {groups} equal groups")
        ranked, order = g_idx.sort(dim=-1, stable=True)
        places = torch.arange(order.shape[-1], device=order.device)
        places = places + (gaps.cumsum(-1) - gaps).gather(-1, ranked)
        columns = order.new_full((*order.shape[:-1], inputs), -1).scatter_(-1, places, order)
        return columns, g_idx.gather(-1, columns[..., ::group_size].clamp(min=0))


def group_sizes(g_idx: Tensor, groups: int) -> Tensor:
    """Count each group's members along the last axis. An index out of range counts for none."""
    index = g_idx.long().clamp(0, groups - 1)
    sizes = index.new_zeros((*g_idx.shape[:-1], groups))
    return sizes.scatter_add_(-1, index, (index == g_idx).long())


@attrs.frozen
class _GroupIndex(Field):
    """Uniform values would give the groups unequal sizes."""

    group_size: int = attrs.field(kw_only=True)

    def random(self, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        *experts, _, inputs = self.shape
        whole = (int(self.typical[1]) + 1) * self.group_size
        noise = torch.rand((*experts, 1, whole), device=device, generator=generator)
        g_idx = noise.argsort(-1)[..., :inputs] // self.group_size
        return g_idx.to(self.dtype).expand(self.shape).contiguous()


def _fields(outputs: int, inputs: int, dtype: torch.dtype, variant: Variant) -> dict[str, Field]:
    whole = inputs * (variant.input_slices or 1)
    size = variant.group_size or whole
    fields = INT4.fields(outputs, whole, dtype, variant)
    return fields | {
        "codes": attrs.evolve(fields["codes"], shape=(outputs, inputs // 2)),
        "g_idx": _GroupIndex(
            (1, inputs), torch.int32, (0, whole // size - 1), per_projection=True, group_size=size
        ),
    }


ACT_ORDER = WeightFormat(
    name="int4_act_order",
    record=ActOrderWeight,
    fields=_fields,
    input_multiple=2,
    variants=[Variant(group_size=128, zero_points=True), Variant(group_size=64, input_slices=2)],
)
