"""Declares the NVFP4 GEMM backends: weight-only from Ampere on, and native on Blackwell."""

from archfit_nvfp4 import native, weight_only
from core import Backend, hookimpl

ARCHFIT_API = 1


@hookimpl
def gemm_backends() -> list[Backend]:
    return [*native.backends(), weight_only.backend()]
