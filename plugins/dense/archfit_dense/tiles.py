"""Tile choice, as pure functions of the shape and the device.

The 16-bit sizes were swept on an H200. The FP8 tiles hold the same number of bytes of the weight.
"""

from typing import NamedTuple

from core import Device
from core.cuda.sizes import divide_up, power_of_two_up
from core.ops import GemmRequest

SKINNY_ROWS = (16, 32, 64)
"""The row counts that the tensor-core kernel is compiled for. More rows are a prefill."""

ENCODED_IN_PRODUCT_ROWS = SKINNY_ROWS[0]
"""Up to this many rows, each program quantizes x itself. For more, that outlasts its loads."""

SHARED_MEMORY = 96 * 1024

_MAX_PARTS = 8


class GemvTile(NamedTuple):
    k: int
    warps: int
    n: int
    ahead: int = 4
    """Tiles that are loaded before the wait, at 16 registers a thread each."""


class SkinnyTile(NamedTuple):
    used_n: int
    """How many of the tile's n rows a program really takes."""

    parts: int
    """The split-K factor: how many programs share those rows, each taking a part of K."""

    stages: int
    n: int = 64
    k: int = 128


class PrefillTile(NamedTuple):
    k: int
    stages: int
    m: int = 128
    n: int = 128
    warps: int = 8


def gemv_tile(request: GemmRequest) -> GemvTile:
    k = min(max(power_of_two_up(request.in_features), 256), 1024)
    return GemvTile(k=k, warps=k // 256, n=8 if request.format == "fp8" else 4)


def skinny_tile(request: GemmRequest, device: Device, rows: int) -> SkinnyTile:
    """Give every multiprocessor the same load: the kernel takes as long as the busiest one."""
    tile = SkinnyTile(used_n=0, parts=1, stages=0)
    outputs, multiprocessors = request.out_features, device.multiprocessors
    tiles = divide_up(outputs, tile.n)
    parts = max(1, min(multiprocessors // tiles, request.in_features // (4 * tile.k), _MAX_PARTS))
    load = divide_up(tiles * parts, multiprocessors)
    used_n = 4 * divide_up(outputs, 4 * (load * multiprocessors // parts))
    size, is_fp8 = request.dtype.itemsize, request.format == "fp8"
    column_bytes = tile.n * (1 if is_fp8 else size) + rows * size
    columns = device.shared_memory // (load * column_bytes)  # that a program has room for
    k = 2 * tile.k if is_fp8 and columns >= 8 * tile.k else tile.k
    stages = min(max(columns // k, 3), 6)
    return tile._replace(used_n=max(used_n, 16), parts=parts, stages=stages, k=k)


def prefill_tile(device: Device, k: int) -> PrefillTile:
    """Return the tile for FP8 weights. `k` is the number of inputs in 128 bytes of a row of x."""
    return PrefillTile(k=k, stages=4 if device.shared_memory >= 160 * 1024 else 3)


def workspace(request: GemmRequest, device: Device) -> int:
    """Count the normed input, and the product before its epilogue (whole, or in float32 parts)."""
    rows, size = request.max_rows, request.dtype.itemsize
    whole = rows * size if request.format == "dense" else 0  # Only the cuBLAS path stores it whole.
    parts = skinny_tile(request, device, SKINNY_ROWS[-1]).parts
    product = max(whole, min(rows, SKINNY_ROWS[-1]) * parts * 4 if parts > 1 else 0)
    return rows * request.in_features * size + product * request.out_features
