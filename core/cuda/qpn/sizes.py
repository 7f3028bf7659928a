"""The requests that QPN takes, and the memory that they need."""

from collections.abc import Iterator

from core.cuda.qpn.layout import STEP, TILE, Layout, gemm_layout, moe_layouts, padded
from core.cuda.router import Router
from core.cuda.weight_only import int4_limits
from core.device import Device
from core.ops import GemmRequest, MoeRequest

MAX_DIRECT_ROWS = 64
"""More rows go to cuBLAS, which shares its operands better than passes do."""

ROW_BYTES = TILE * 4
"""The shared memory for one row of a warp's sums."""

STEP_THREADS = TILE * STEP // 8
"""How many threads of expand.cu take one step of a tile."""

_SLAB_VALUES = 2**25
_ROUTE_BYTES = 40  # its id and weight, a copy of both, its wave, its place, and at worst a group


def limits(request: GemmRequest | MoeRequest, device: Device) -> Iterator[str]:
    yield from int4_limits(request)
    if isinstance(request, MoeRequest):
        yield from Router.limits(request)


def slab_tiles(layout: Layout) -> int:
    """How many tiles are written out at a time for cuBLAS."""
    return min(layout.tiles, max(1, _SLAB_VALUES // (TILE * STEP * layout.steps)))


def gemm_weight_bytes(request: GemmRequest, device: Device, metadata_bytes: int = 4) -> int:
    return gemm_layout(request, metadata_bytes).nbytes


def moe_weight_bytes(
    request: MoeRequest, device: Device, metadata_bytes: int = 4, w13_reader: str | None = None
) -> int:
    return request.experts * sum(layout.nbytes for layout in moe_layouts(request, metadata_bytes))


def gemm_workspace(request: GemmRequest, device: Device) -> int:
    """A call needs a slab, and a copy of x if that is strided. A build needs the tiles' peaks."""
    layout = gemm_layout(request)
    slab_rows = TILE * slab_tiles(layout) * (request.max_rows > MAX_DIRECT_ROWS)
    call = 2 * (request.max_rows + slab_rows) * padded(request.in_features)
    return max(call, 4 * layout.tiles * STEP_THREADS)


def moe_workspace(request: MoeRequest, device: Device) -> int:
    """Count copies of x and the result, and each route's indices, intermediate and outputs."""
    row = 2 * padded(request.hidden)
    route = _ROUTE_BYTES + 2 * padded(request.intermediate) + row
    return request.max_rows * (2 * row + request.top_k * route)
