"""A fused GEMM for any weight format that decodes to 16-bit values in registers.

docs/cuda.md says how it works, and what a format has to provide.
"""

from core.cuda.weight_only.format import Format
from core.cuda.weight_only.slabs import (
    NVFP4_SLAB,
    Packable,
    Slab,
    int4_limits,
    int4_slab,
    pack_arguments,
    row_scales,
    slab_for,
)

__all__ = [
    "NVFP4_SLAB",
    "Format",
    "Packable",
    "Slab",
    "int4_limits",
    "int4_slab",
    "pack_arguments",
    "row_scales",
    "slab_for",
]
