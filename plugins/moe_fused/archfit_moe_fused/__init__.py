"""Mixtures of experts in any weight format. This module only declares the backend."""

from collections.abc import Iterator

from archfit_moe_fused import layout
from core import Backend, Device, Priority, hookimpl
from core.cuda.router import Router
from core.cuda.weight_only import int4_limits
from core.ops import MoeRequest

ARCHFIT_API = 1


@hookimpl
def moe_backends() -> list[Backend]:
    return [
        Backend(
            name="grouped",
            build=f"{__name__}.moe:build",
            priority=Priority.TUNED,
            targets=["sm_80"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["bfloat16", "float16"],
            formats=["dense", "fp8", "int4", "nvfp4"],
            shared_memory=99 * 1024,
            requires=["nvrtc>=12.0"],
            limits=_limits,
            workspace=layout.workspace,
            weight_bytes=layout.weight_bytes,
        )
    ]


def _limits(request: MoeRequest, device: Device) -> Iterator[str]:
    yield from int4_limits(request)
    yield from Router.limits(request)
    if request.max_rows * request.top_k * max(request.hidden, request.intermediate, 128) > 2**34:
        yield "takes at most 2^34 values for all routes of a call"
