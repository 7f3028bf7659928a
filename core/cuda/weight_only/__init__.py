"""A fused GEMM for any weight format that decodes to 16-bit values in registers.

docs/cuda.md says how it works, and what a format has to provide.
"""

from core.cuda.weight_only.format import Format

__all__ = ["Format"]
