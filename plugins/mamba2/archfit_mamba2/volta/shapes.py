"""The limits and the memory of the kernels for Volta and Turing."""

from collections.abc import Iterator

from archfit_mamba2 import tiles
from core import Device
from core.cuda import squares
from core.ops import RecurrenceRequest


def limits(request: RecurrenceRequest, device: Device) -> Iterator[str]:
    yield from tiles.limits(request, device)
    if request.mamba2:
        yield from squares.state_limits(request.key_dim, request.value_dim)


def workspace(request: RecurrenceRequest, device: Device) -> int:
    """For each group, a token also has a row of C B' in float32."""
    return tiles.workspace(request, device, per_group=4 * squares.SIDE)
