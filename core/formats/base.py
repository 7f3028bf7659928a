"""What a weight format is made of: a record of tensors, and the shapes of those tensors."""

import abc
import math
from collections.abc import Callable, Sequence

import attrs
import torch
from attrs import validators
from torch import Tensor

from core.errors import ArchfitError


@attrs.frozen(eq=False)
class Weight(abc.ABC):
    """A matrix in some format: an attrs class whose fields are tensors, or None where unused.

    In a bank of experts, every tensor has the expert as an additional first axis.
    """

    @abc.abstractmethod
    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        """Return those rows of the matrix in float32. The references use only this."""

    def round_inputs(self, x: Tensor) -> Tensor:
        """Quantize x as a backend with `quantizes_inputs` would, and return it in float32."""
        raise NotImplementedError(f"{type(self).__name__} does not define round_inputs")


@attrs.frozen
class Field:
    """The shape and dtype of one tensor of a record."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    typical: tuple[float, float]
    """The range of random values. Uniform ones make a matrix that keeps its input's scale."""

    merge: Callable[[Tensor], Tensor] | None = None
    """For a scalar of the whole matrix: reduces the fused projections' values to one.

    They lie along the last axis.
    """

    per_projection: bool = False
    """Whether it has one row for a whole projection, and not one for each output.

    Such projections are not fused, except for an expert's gate and up.
    """

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def random(self, device: torch.device, generator: torch.Generator | None = None) -> Tensor:
        low, high = self.typical
        is_narrow = self.dtype.is_floating_point and self.dtype.itemsize == 1  # has no uniform_
        dtype = torch.float16 if is_narrow else self.dtype
        tensor = torch.empty(self.shape, dtype=dtype, device=device)
        if not dtype.is_floating_point:
            return tensor.random_(int(low), int(high) + 1, generator=generator)
        return tensor.uniform_(low, high, generator=generator).to(self.dtype)


@attrs.frozen(kw_only=True)
class Variant:
    """The settings of a format. A GEMM or MoE request has fields of the same names."""

    group_size: int | None = None
    zero_points: bool = False
    quantized_inputs: bool = False
    dynamic_inputs: bool = False
    input_slices: int | None = None

    def in_use(self) -> list[str]:
        return [name for name, value in attrs.asdict(self).items() if value]


@attrs.frozen(kw_only=True)
class WeightFormat:
    """What the hook `weight_formats` returns.

    Projections are fused by joining their tensors along the outputs, and a rank gets the tensors
    of a smaller matrix. So each tensor has the outputs as its first axis, or is a scalar that
    says how to `merge`.
    """

    name: str = attrs.field(validator=validators.matches_re(r"\w+"))
    record: type[Weight]
    fields: Callable[[int, int, torch.dtype, Variant], dict[str, Field]]
    """(outputs, inputs, the activations' dtype, variant) -> the record's tensors, by name."""

    input_multiple: int = attrs.field(
        default=1, validator=[validators.instance_of(int), validators.gt(0)]
    )
    """How many inputs are packed or scaled together, apart from any `group_size`."""

    ragged_groups: bool = False
    """Whether a row's last group may be short. `group_size` must then be a power of two, so that
    it follows from a record's shapes."""

    variants: Sequence[Variant] = attrs.field(
        default=(Variant(),),
        validator=validators.deep_iterable(validators.instance_of(Variant), validators.min_len(1)),
    )
    """The variants that the kit tries, the usual one first. A setting that none uses is refused."""

    def __attrs_post_init__(self) -> None:
        if not issubclass(self.record, Weight):
            raise ArchfitError(f"the record of {self.name} must be a subclass of Weight")
        for variant in self.variants:
            self._require_fusable(variant)

    def takes(self, setting: str) -> bool:
        return any(setting in variant.in_use() for variant in self.variants)

    def input_block(self, variant: Variant) -> int:
        """A rank's slice has a multiple of this many inputs. So has a matrix, unless ragged."""
        return math.lcm(self.input_multiple, variant.group_size or 1)

    def _require_fusable(self, variant: Variant) -> None:
        inputs = 64 * self.input_block(variant)
        small, large = (self.fields(n, inputs, torch.float16, variant) for n in (256, 512))
        for name, field in small.items():
            if name not in attrs.fields_dict(self.record):
                raise ArchfitError(f"{self.record.__name__} has no attrs field {name!r}")
            rest = field.shape[1:]
            fusable = ((), ()) if field.merge else ((256, *rest), (512, *rest))
            if (field.shape, large[name].shape) != fusable and not field.per_projection:
                raise ArchfitError(
                    f"{name} of the format {self.name} must have the outputs as its first axis, "
                    "or be a scalar with a merge"
                )


def tensors_of(weight: Weight) -> dict[str, Tensor]:
    return attrs.asdict(weight, recurse=False, filter=lambda _, value: value is not None)


def nibbles(packed: Tensor) -> Tensor:
    """Each byte of the last axis as two values, the low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
