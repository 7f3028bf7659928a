"""Grouped int4 on core's weight-only GEMM, for Ampere and later."""

from archfit_awq_qpn.weight_only.declaration import backend

__all__ = ["backend"]
