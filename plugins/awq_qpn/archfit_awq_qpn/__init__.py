"""Declares the backends for grouped int4 weights, from the V100 to Blackwell."""

from archfit_awq_qpn import qpn, weight_only
from core import Backend, hookimpl

ARCHFIT_API = 1


@hookimpl
def gemm_backends() -> list[Backend]:
    return [weight_only.backend(), qpn.gemm_backend()]


@hookimpl
def moe_backends() -> list[Backend]:
    return [qpn.moe_backend()]
