"""Experts in host memory, and the recently used on the GPU. This module only declares it."""

from collections.abc import Iterator

from archfit_moe_offload import sizes
from core import Backend, Device, Priority, hookimpl
from core.ops import PlacementRequest

ARCHFIT_API = 1


@hookimpl
def placement_backends() -> list[Backend]:
    return [
        Backend(
            name="lru",
            build=f"{__name__}.pool:build",
            priority=Priority.TUNED,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["float32", "float16", "bfloat16"],
            requires=["nvrtc>=12.0"],
            limits=_limits,
            workspace=sizes.workspace,
        )
    ]


def _limits(request: PlacementRequest, device: Device) -> Iterator[str]:
    if request.experts > sizes.MOST_EXPERTS:
        yield f"places layers of at most {sizes.MOST_EXPERTS} experts, not {request.experts}"
