"""Declares the GEMM and the MoE backend `awq_qpn.qpn`."""

from collections.abc import Iterator
from typing import Any

from archfit_awq_qpn.qpn import sizes
from core import Backend, Device, Option, Priority
from core.cuda.router import Router
from core.cuda.weight_only import int4_limits
from core.ops import MoeRequest

_METADATA = {"metadata_bytes": Option([4, 3])}
_COMMON: dict[str, Any] = {
    "name": "qpn",
    "priority": Priority.PORTABLE,
    "targets": ["sm_70"],
    "tested_on": ["sm_90"],
    "capturable": True,
    "dtypes": ["float16"],
    "formats": ["int4"],
    "requires": ["nvrtc>=12.0"],
}


def gemm_backend() -> Backend:
    return Backend(
        **_COMMON,
        build="archfit_awq_qpn.qpn.gemm:QpnGemm",
        limits=lambda request, device: int4_limits(request),
        workspace=sizes.gemm_workspace,
        weight_bytes=sizes.gemm_weight_bytes,
        options=_METADATA,
    )


def moe_backend() -> Backend:
    return Backend(
        **_COMMON,
        build="archfit_awq_qpn.qpn.moe:build",
        only_forced_on=["sm_80"],  # From sm_80 on, m8n8k4 does not run on tensor cores.
        limits=_moe_limits,
        workspace=sizes.moe_workspace,
        weight_bytes=sizes.moe_weight_bytes,
        options=_METADATA | {"w13_reader": Option(["cooperative", "scalar"])},
    )


def _moe_limits(request: MoeRequest, device: Device) -> Iterator[str]:
    yield from int4_limits(request)
    yield from Router.limits(request)
