"""What the declaration and the kernels both have to know."""

from core import Device
from core.ops import PlacementRequest

MOST_EXPERTS = 4096
"""Of a layer. The lookup keeps a few words of shared memory for each."""

WAVES = 4
"""Of a prefill: the hits, and then the misses in equal parts."""

_TABLES = 4 << 20
"""An expert of any layer takes 4 bytes and a slot 16, so this serves 200,000 of both."""


def workspace(request: PlacementRequest, device: Device) -> int:
    """The tables, and a call's slot ids: all of them, and each wave's."""
    return _TABLES + 4 * (1 + WAVES) * request.max_rows * request.top_k
