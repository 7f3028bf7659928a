"""Declares the placement that keeps experts in host memory, with an LRU cache on the GPU."""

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
    if request.experts > sizes.MAX_EXPERTS:
        yield f"places layers of at most {sizes.MAX_EXPERTS} experts, not {request.experts}"
