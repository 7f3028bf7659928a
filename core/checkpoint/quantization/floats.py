"""FP8 and NVFP4 tensors, whose layout ModelOpt and compressed-tensors share."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from core.checkpoint.parameters import Stored
from core.checkpoint.quantization.scheme import Scheme
from core.formats import NVFP4_BLOCK


def fp8(quantized_inputs: bool, per_row: bool = False) -> Scheme:
    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        scale = f"{module}.weight_scale"
        return {
            "values": Stored(f"{module}.weight", (outputs, inputs), torch.float8_e4m3fn),
            "scales": Stored(scale, (outputs, 1)) if per_row else Stored.scalar(scale, outputs),
            "input_scale": Stored.scalar(f"{module}.input_scale"),
        }

    return Scheme(format="fp8", quantized_inputs=quantized_inputs, spell=spell)


def nvfp4(
    quantized_inputs: bool, codes: str, scale: str, input_scale: str, inverted: bool
) -> Scheme:
    """The NVFP4 scheme under a writer's tensor names.

    `inverted` says that the writer stores the reciprocals of the global scales.
    """

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        blocks = (outputs, inputs // NVFP4_BLOCK)
        return {
            "codes": Stored(f"{module}.{codes}", (outputs, inputs // 2), torch.uint8),
            "block_scales": Stored(f"{module}.weight_scale", blocks, torch.float8_e4m3fn),
            "scales": _scalar(f"{module}.{scale}", outputs, inverted),
            "input_scale": _scalar(f"{module}.{input_scale}", 1, inverted),
        }

    return Scheme(format="nvfp4", quantized_inputs=quantized_inputs, spell=spell)


def _scalar(name: str, copies: int, inverted: bool) -> Stored:
    return Stored(name, (), convert=_inverse(copies)) if inverted else Stored.scalar(name, copies)


@functools.cache
def _inverse(copies: int) -> Callable[[Tensor], Tensor]:
    def convert(stored: Tensor) -> Tensor:
        value = stored.float()
        # An uncalibrated expert has 0, or 2688 / 0: both give 0. -inf stays, to be refused.
        value = torch.where((value == 0) | value.isneginf(), value, value.reciprocal())
        return value[:, None].expand(-1, copies)

    return convert
