"""Declares the NVFP4 GEMM backends: QPN on Volta, weight-only from Ampere, native on Blackwell."""

from archfit_nvfp4 import native, weight_only
from core import Backend, Priority, hookimpl
from core.cuda import qpn

ARCHFIT_API = 1


@hookimpl
def gemm_backends() -> list[Backend]:
    return [
        *native.backends(),
        weight_only.backend(),
        Backend(name="qpn", priority=Priority.PORTABLE, formats=["nvfp4", "mxfp4"], **qpn.GEMM),
    ]
