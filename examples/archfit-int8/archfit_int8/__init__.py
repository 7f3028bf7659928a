"""The hooks."""

import core
from archfit_int8.format import INT8
from archfit_int8.granite import GRANITE
from archfit_int8.reader import READER
from core.checkpoint import QuantizationReader
from core.formats import WeightFormat
from core.models import Family

ARCHFIT_API = 1


@core.hookimpl
def weight_formats() -> list[WeightFormat]:
    return [INT8]


@core.hookimpl
def quantization_readers() -> list[QuantizationReader]:
    return [READER]


@core.hookimpl
def model_families() -> list[Family]:
    return [GRANITE]
