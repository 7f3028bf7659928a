"""The groups that both kernels take."""

from collections.abc import Iterator

from core import Device
from core.ops import GemmRequest, MoeRequest

SMALLEST = 32


def limits(request: GemmRequest | MoeRequest, device: Device) -> Iterator[str]:
    if request.group_size and request.group_size % SMALLEST:
        yield f"takes groups of a multiple of {SMALLEST} or a whole row, not {request.group_size}"
