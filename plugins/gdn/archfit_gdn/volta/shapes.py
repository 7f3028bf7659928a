"""The limits and the memory of the kernels for Volta and Turing."""

from collections.abc import Iterator

from archfit_gdn import tiles
from core import Device
from core.cuda import squares
from core.ops import RecurrenceRequest


def limits(request: RecurrenceRequest, device: Device) -> Iterator[str]:
    yield from tiles.limits(request, device)
    yield from squares.state_limits(request.key_dim, request.value_dim)


def workspace(request: RecurrenceRequest, device: Device) -> int:
    """For each value head, a token has a row of W and of P, and two gates in float32."""
    return tiles.workspace_with(request, per_head=2 * squares.SIDE * request.dtype.itemsize + 8)
