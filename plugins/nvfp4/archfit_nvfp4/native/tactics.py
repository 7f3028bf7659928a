"""The ways to tile a product. The defaults are reasoned from the machine's size, not measured."""

from typing import NamedTuple

from archfit_nvfp4.native.layout import INPUTS, OUTPUTS
from core import Device
from core.cuda.sizes import divide_up, round_up
from core.ops import GemmRequest

SHARED_MEMORY = 96 * 1024

# Two blocks then fit on an SM of sm_100, and one's epilogue overlaps the other's main loop.
_MAX_SHARED = 112 * 1024
_MAX_TOKENS = 128
_MAX_PARTIAL_TOKENS = 256  # This limits tokens times parts, since one block adds all the parts up.
_WAVES = (1, 2)


class Tactic(NamedTuple):
    tokens: int
    """The tokens of a tile. Below 32, a step's scales are too few for Triton to prefetch."""

    depth: int
    """The inputs of a step."""

    parts: int
    """The split-K factor: how many blocks share a tile, each taking a part of K."""

    stages: int

    @property
    def warps(self) -> int:
        return 8 if self.tokens == _MAX_TOKENS else 4


def candidates(request: GemmRequest, device: Device, rows: int) -> list[Tactic]:
    shapes = [(128, 256), (128, 128), (64, 256)]
    if rows <= 64:
        shapes = [(64, 256), (32, 256)] if rows > 32 else [(32, 256)]
    tactics = (
        Tactic(tokens, depth, parts, stages)
        for tokens, depth in shapes
        for parts in _parts(request, device, rows, tokens, depth)
        for stages in _stages(device, tokens, depth)
    )
    return list(dict.fromkeys(tactics))


def _parts(request: GemmRequest, device: Device, rows: int, tokens: int, depth: int) -> list[int]:
    """Return the split-K factors that give each SM one block or two, and no split."""
    tiles = divide_up(rows, tokens) * divide_up(request.out_features, OUTPUTS)
    steps = round_up(request.in_features, INPUTS) // depth
    most = min(_MAX_PARTIAL_TOKENS // tokens, steps // 2)
    wanted = (max(1, min(waves * device.multiprocessors // tiles, most)) for waves in _WAVES)
    # The double division leaves no part empty.
    return [*(divide_up(steps, divide_up(steps, parts)) for parts in wanted), 1]


def _stages(device: Device, tokens: int, depth: int) -> list[int]:
    """Return the longest pipeline that fits, and a short one that leaves room for more blocks."""
    buffers = min(device.shared_memory, _MAX_SHARED) // _bytes(OUTPUTS + tokens, depth)
    # Triton takes a buffer less than the stages, except where it overlaps tcgen05's products.
    overlaps = device.arch.startswith(("sm_10", "sm_11")) and tokens == _MAX_TOKENS
    longest = buffers if overlaps else buffers + 1
    return [min(longest, 5), min(longest, 3)]


def workspace(request: GemmRequest, device: Device) -> int:
    """Count the quantized input, and for each block of a split GEMM its sums and a counter."""
    rows, inputs = round_up(request.max_rows, _MAX_TOKENS), round_up(request.in_features, INPUTS)
    blocks = max(_WAVES) * device.multiprocessors
    return _bytes(rows, inputs) + blocks * 4 * (OUTPUTS * _MAX_TOKENS + 1)


def _bytes(rows: int, inputs: int) -> int:
    return rows * (inputs // 2 + inputs // 16)
