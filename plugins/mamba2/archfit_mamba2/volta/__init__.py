"""Mamba-2 with its prefill on the tensor cores of Volta and Turing."""
