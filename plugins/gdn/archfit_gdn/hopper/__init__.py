"""Gated DeltaNet in CUDA for Hopper (sm_90a)."""
