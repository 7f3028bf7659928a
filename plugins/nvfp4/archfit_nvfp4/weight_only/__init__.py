"""NVFP4 weights with 16-bit activations, on core's weight-only GEMM."""

from archfit_nvfp4.weight_only.declaration import backend

__all__ = ["backend"]
