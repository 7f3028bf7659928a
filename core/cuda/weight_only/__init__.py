"""A fused GEMM for any weight format that decodes to 16-bit values in registers.

A plugin describes its format to include/weight_only/layout.cuh, and packs its weights to match.
"""

from core.cuda.weight_only.gemm import Format, WeightOnlyGemm
from core.cuda.weight_only.space import candidates

__all__ = ["Format", "WeightOnlyGemm", "candidates"]
