"""NVFP4 weights and activations (W4A4) on Blackwell's block-scaled tensor cores."""

from archfit_nvfp4.native.declaration import backends

__all__ = ["backends"]
