"""The decode GEMM and GEMV in CUDA for Hopper (sm_90a)."""
