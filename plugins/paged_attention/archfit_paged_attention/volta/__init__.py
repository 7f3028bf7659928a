"""Attention on `mma.m8n8k4`, the tensor cores of Volta and Turing."""
