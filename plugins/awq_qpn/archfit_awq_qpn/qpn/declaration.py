"""Declares the GEMM and the MoE backend `awq_qpn.qpn`."""

from typing import Any

from core import Backend, Option, Priority
from core.cuda import qpn

_METADATA = {"metadata_bytes": Option([4, 3])}


def gemm_backend() -> Backend:
    # On later cards it stands behind `weight_only`.
    shared: dict[str, Any] = qpn.GEMM | {"only_forced_on": []}
    return Backend(
        name="qpn", priority=Priority.PORTABLE, formats=["int4"], options=_METADATA, **shared
    )


def moe_backend() -> Backend:
    options = _METADATA | {"w13_reader": Option(["cooperative", "scalar"])}
    return Backend(
        name="qpn", priority=Priority.PORTABLE, formats=["int4"], options=options, **qpn.MOE
    )
