"""Int4 on Volta's tensor cores, with quad pairs across N (QPN)."""

from archfit_awq_qpn.qpn.declaration import gemm_backend, moe_backend

__all__ = ["gemm_backend", "moe_backend"]
