"""Where `quantize.py` puts each tensor of the record."""

import torch

from core.checkpoint import Config, Modules, Quantization, QuantizationReader, Scheme, Stored


def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
    return {
        "codes": Stored(f"{module}.weight", (outputs, inputs), torch.int8),
        "scales": Stored(f"{module}.weight_scale", (outputs,)),
    }


def read(settings: Config, repository: object) -> Quantization:
    ignored = Modules(settings.items("ignore", str), settings)
    return Quantization(default=Scheme(format="int8", spell=spell), ignored=ignored)


READER = QuantizationReader(name="int8", read=read)
