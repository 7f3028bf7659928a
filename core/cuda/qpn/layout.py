"""The host's side of include/qpn/layout.cuh: a format's decoder, and a packed matrix's tensors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from core.cuda.compiler import Defines
from core.cuda.kernel import Argument
from core.cuda.sizes import divide_up, round_up
from core.ops import GemmRequest, MoeRequest

# As in the headers.
TILE = 32
STEP = 32
MAX_PARTS = 10
_PART_STEPS = 4

Spec = tuple[torch.dtype, tuple[int, ...]]


class Decoder(NamedTuple):
    """A struct of decoders.cuh."""

    name: str
    bits: int
    record_bytes: int = 0
    has_row_scales: bool = False

    @property
    def leaves_out_scales(self) -> bool:
        """Whether what it decodes still lacks a scale, which the sums get in float32."""
        return self.name not in ("Dense", "Int4")

    @property
    def defines(self) -> Defines:
        return {"DECODER": self.name, "RECORD_BYTES": self.record_bytes}


DECODERS = {
    "dense": Decoder("Dense", 16),
    "fp8": Decoder("Fp8", 8, has_row_scales=True),
    "fp8_block": Decoder("Fp8Block", 8, record_bytes=4),
    "int4": Decoder("Int4", 4, record_bytes=4),
    "mxfp4": Decoder("Mxfp4", 4, record_bytes=1),
    "nvfp4": Decoder("Nvfp4", 4, record_bytes=2, has_row_scales=True),
}
_RECORD_FOR_EACH_STEP = ("mxfp4", "nvfp4")


def padded(inputs: int) -> int:
    return round_up(inputs, STEP)


class Layout(NamedTuple):
    """A packed matrix: tiles of 32 outputs, each in steps of 32 inputs."""

    decoder: Decoder
    tiles: int
    steps: int
    group_steps: int
    """How many steps share a record."""

    has_biases: bool

    @classmethod
    def of(
        cls, request: GemmRequest | MoeRequest, outputs: int, inputs: int, metadata_bytes: int
    ) -> "Layout":
        """Only int4 has a choice of `metadata_bytes`."""
        decoder = DECODERS[request.format]
        if request.format == "int4":
            decoder = decoder._replace(record_bytes=metadata_bytes)
        group = STEP if request.format in _RECORD_FOR_EACH_STEP else request.group_size or inputs
        counts = divide_up(outputs, TILE), divide_up(inputs, STEP), divide_up(group, STEP)
        return cls(decoder, *counts, isinstance(request, MoeRequest) and request.biases)

    @property
    def specs(self) -> dict[str, Spec]:
        """The dtype and the shape of each tensor that it has."""
        decoder, tiles = self.decoder, self.tiles
        specs: dict[str, Spec] = {
            "codes": (torch.int32, (tiles, self.steps * decoder.bits // 4, TILE, 4))
        }
        if decoder.record_bytes:
            groups = divide_up(self.steps, self.group_steps)
            specs["metadata"] = torch.uint8, (tiles, groups, TILE, decoder.record_bytes)
        if decoder.has_row_scales:
            specs["scales"] = torch.float32, (tiles * TILE,)
        if self.has_biases:
            specs["biases"] = torch.float32, (tiles * TILE,)
        return specs

    @property
    def nbytes(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.specs.values())

    def arguments(self, tensors: dict[str, Tensor]) -> tuple[Argument, ...]:
        """Return what a kernel's MATRIX_PARAMETERS take."""
        pointers = map(tensors.get, ("codes", "metadata", "scales", "biases"))
        return *pointers, self.tiles, self.steps, self.group_steps

    def parts(self, most: int = MAX_PARTS) -> int:
        """The fewest parts of the inputs that are each as short as `most` parts would be.

        This fixes the order of a sum, so it must not depend on the batch.
        """
        units = divide_up(self.steps, _PART_STEPS)
        return divide_up(units, divide_up(units, most))


def gemm_layout(request: GemmRequest, metadata_bytes: int = 4) -> Layout:
    return Layout.of(request, request.out_features, request.in_features, metadata_bytes)


def moe_layouts(request: MoeRequest, metadata_bytes: int = 4) -> tuple[Layout, Layout]:
    """Return the layouts of W13 and W2. W13's outputs are padded to match W2's inputs."""
    hidden, inner = request.hidden, request.intermediate
    w13 = Layout.of(request, (1 + request.is_gated) * padded(inner), hidden, metadata_bytes)
    return w13, Layout.of(request, hidden, inner, metadata_bytes)
