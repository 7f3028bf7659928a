"""The host's side of a `Slab`, and of those that include/weight_only has for built-in formats."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from core.cuda.compiler import VALUES, Defines
from core.cuda.kernel import Argument
from core.cuda.sizes import divide_up
from core.cuda.weight_only.tactic import CHUNK_INPUTS, TILE_ROWS
from core.ops import Fp8BlockWeight, Fp8Weight, GemmRequest, Int4Weight, MoeRequest, Nvfp4Weight

NORM = Path(__file__).with_name("norm.cu")
"""The one kernel of the GEMM that is the same for every slab."""

Packable = Fp8Weight | Fp8BlockWeight | Int4Weight | Nvfp4Weight
"""The records that a `pack` kernel reads. MXFP4 becomes NVFP4 first."""

_SMALLEST_GROUP = 32


class Slab(NamedTuple):
    """How 16 rows by one or two chunks of 64 inputs are stored."""

    nbytes: int
    chunks: int = 1
    defines: Defines = MappingProxyType({})
    decoded: Mapping[torch.dtype, float] = dict.fromkeys(VALUES, 1.0)
    """By dtype, the ratio of a decoded weight to the true one."""

    @property
    def inputs(self) -> int:
        return self.chunks * CHUNK_INPUTS

    @property
    def chunk_bytes(self) -> int:
        return self.nbytes // self.chunks

    def grid(self, request: GemmRequest) -> tuple[int, int]:
        """Return how many tiles of 16 rows the matrix has, and how many slabs each tile."""
        slabs = divide_up(request.in_features, self.inputs)
        return divide_up(request.out_features, TILE_ROWS), slabs

    def macros(self, dtype: torch.dtype) -> Defines:
        """Return the macros that the slab's header needs."""
        sizes = {"SLAB_BYTES": self.nbytes, "SLAB_CHUNKS": self.chunks}
        return {"VALUE": VALUES[dtype], **sizes, **self.defines}


NVFP4_SLAB = Slab(576, decoded=dict.fromkeys(VALUES, 2.0**-7))


def int4_slab(request: GemmRequest | MoeRequest) -> Slab:
    """Return the int4 slab. A longer group is stored as several that divide both it and a slab."""
    inputs = 2 * CHUNK_INPUTS
    group = math.gcd(request.group_size or 0, inputs)
    row_bytes = inputs // 2 + inputs // group * (2 + request.zero_points)
    defines = {"GROUP_INPUTS": group, "ZERO_POINTS": request.zero_points}
    return Slab(TILE_ROWS * row_bytes, 2, defines, {torch.float16: 1.0, torch.bfloat16: 2.0**-6})


def _fp8_slab(request: GemmRequest | MoeRequest) -> Slab:
    if request.format == "fp8":
        decoded = {torch.float16: 2.0**-8, torch.bfloat16: 1.0}
        return Slab(TILE_ROWS * CHUNK_INPUTS, 1, {"GROUP_INPUTS": 0}, decoded)
    inputs = 2 * CHUNK_INPUTS
    group = math.gcd(request.group_size or 0, inputs)
    row_bytes, decoded = inputs + inputs // group * 2, {torch.float16: 2.0**7, torch.bfloat16: 1.0}
    return Slab(TILE_ROWS * row_bytes, 2, {"GROUP_INPUTS": group}, decoded)


def slab_for(request: GemmRequest | MoeRequest) -> Slab:
    """Return the slab of a built-in quantized format."""
    if request.format in ("nvfp4", "mxfp4"):
        return NVFP4_SLAB
    return int4_slab(request) if request.format == "int4" else _fp8_slab(request)


def int4_limits(request: GemmRequest | MoeRequest) -> Iterator[str]:
    """Say if a slab cannot hold the request's groups. Block FP8 has the same limit."""
    if (group := request.group_size) and group % _SMALLEST_GROUP:
        yield f"takes groups of a multiple of {_SMALLEST_GROUP} or a whole row, not {group}"


def pack_arguments(weight: Packable) -> tuple[Argument, ...]:
    """Return the trailing arguments of the format's `pack` kernel."""
    match weight:
        case Fp8Weight():
            return weight.values, None, 0
        case Fp8BlockWeight():
            return weight.values, weight.scales / row_scales(weight)[..., None], weight.group_size
        case Int4Weight():
            return weight.codes, weight.scales, weight.zeros, weight.scales.shape[-1]
        case Nvfp4Weight():
            return weight.codes, weight.block_scales


def row_scales(weight: Fp8Weight | Fp8BlockWeight | Nvfp4Weight) -> Tensor:
    """Return what the slabs leave out of each row.

    With block FP8 that is the power of two above the row's scales. The slabs hold those in the
    model's dtype, so float32 scales are rounded, and those in that dtype stay exact.
    """
    if not isinstance(weight, Fp8BlockWeight):
        return weight.scales
    largest = weight.scales.abs().amax(-1)
    return torch.where(largest > 0, largest / largest.frexp().mantissa, 1)
