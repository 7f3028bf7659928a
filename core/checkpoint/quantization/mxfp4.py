"""`quant_method: mxfp4`, as gpt-oss ships it: only the experts, all stacked in one tensor."""

import attrs

from core.checkpoint.config import Config
from core.checkpoint.quantization import floats
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.readers import QuantizationReader
from core.checkpoint.quantization.scheme import Quantization
from core.checkpoint.repository import Repository


def _read(settings: Config, repository: Repository) -> Quantization:
    scheme = floats.mxfp4("_blocks", "_scales", in_blocks=True)
    return Quantization(
        default=attrs.evolve(scheme, is_stacked=True, source=settings.cite("quant_method")),
        ignored=Modules(settings.items("modules_to_not_convert", str), settings),
        is_quantized=lambda module: ".experts." in module,
    )


READER = QuantizationReader(name="mxfp4", read=_read)
