"""Checkpoints: their files and configs, and how each quantizer stores a weight format.

It exports what a plugin needs to write a quantization reader.
"""

from core.checkpoint.config import Config
from core.checkpoint.parameters import Rule, Stored
from core.checkpoint.quantization.kv_cache import KVScheme
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.readers import QuantizationReader
from core.checkpoint.quantization.scheme import Quantization, Scheme
from core.checkpoint.repository import Repository

__all__ = [
    "Config",
    "KVScheme",
    "Modules",
    "Quantization",
    "QuantizationReader",
    "Repository",
    "Rule",
    "Scheme",
    "Stored",
]
