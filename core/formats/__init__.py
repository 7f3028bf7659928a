"""Weight formats: the records in which backends get matrices, whoever wrote the checkpoint."""

from core.formats.act_order import ActOrderWeight
from core.formats.base import Field, Variant, Weight, WeightFormat, nibbles, tensors_of
from core.formats.dense import DenseWeight
from core.formats.fp8 import Fp8Weight
from core.formats.fp8_block import Fp8BlockWeight
from core.formats.int4 import Int4Weight
from core.formats.mxfp4 import MXFP4_BLOCK, Mxfp4Weight
from core.formats.nvfp4 import NVFP4_BLOCK, Nvfp4Weight

__all__ = [
    "MXFP4_BLOCK",
    "NVFP4_BLOCK",
    "ActOrderWeight",
    "DenseWeight",
    "Field",
    "Fp8BlockWeight",
    "Fp8Weight",
    "Int4Weight",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "Variant",
    "Weight",
    "WeightFormat",
    "nibbles",
    "tensors_of",
]
