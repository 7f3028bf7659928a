"""What the declaration and the launchers both have to know."""

from core import Device
from core.ops import PlacementRequest

MAX_EXPERTS = 4096
"""The most experts in a layer. The kernels keep a few words of shared memory for each."""

WAVES = 4
"""The waves of a prefill: the hits, and then the misses in equal parts."""

PIECE_BYTES = 512
"""What a warp fetches at a time. On the host, an expert's share of a bank is whole pieces."""

_TABLE_BYTES = 4 << 20
"""An expert of any layer takes 8 bytes and a slot 40, so this serves 80,000 of each."""


def workspace(request: PlacementRequest, device: Device) -> int:
    """Count the tables, and a call's slot ids: all of them, and each wave's."""
    return _TABLE_BYTES + 4 * (1 + WAVES) * request.max_rows * request.top_k
