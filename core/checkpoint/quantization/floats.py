"""FP8 and FP4 tensors, whose layouts the quantizers share under different names."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Rule, Stored
from core.checkpoint.quantization.scheme import Scheme
from core.formats import MXFP4_BLOCK, NVFP4_BLOCK

SCALE_NAMES = ("weight_scale", "weight_scale_inv", "qscale_weight")
"""What writers call an FP8 matrix's scale. Each of them multiplies, despite the second's name."""

_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
_NOT_NAN = Rule(lambda scales: _bytes(scales) < 255, "holds a NaN, which is the exponent 255")


def weight_only_note(scheme: Scheme, activations: str) -> str:
    return f"{scheme.format} layers run weight-only, as none rounds activations to {activations}"


def fp8(
    quantized_inputs: bool = False, dynamic_inputs: bool = False, row: tuple[int, ...] | None = None
) -> Scheme:
    """The FP8 scheme with one scale, or with a scale of the shape `row` for each row."""

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        def scalar(copies: int, *keys: str) -> Stored:
            name, *aliases = (f"{module}.{key}" for key in keys)
            return Stored.scalar(name, copies, tuple(aliases))

        if row is None:
            scales = scalar(outputs, *SCALE_NAMES)
        else:
            scales = Stored(f"{module}.weight_scale", (outputs, *row))
        return {
            "values": Stored(f"{module}.weight", (outputs, inputs), torch.float8_e4m3fn),
            "scales": scales,
            "input_scale": scalar(1, "input_scale", "activation_scale", "qscale_act"),
        }

    return Scheme(
        format="fp8", quantized_inputs=quantized_inputs, dynamic_inputs=dynamic_inputs, spell=spell
    )


def block_of(settings: Config, key: str) -> tuple[int, int]:
    """The outputs and inputs of a block. The tensors do not tell, as an edge block may be short."""
    match settings.items(key, int):
        case [rows, columns] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return rows, columns
    raise settings.refusal(f"FP8 by block is not supported without two sizes in {key}")


def fp8_block(
    block: tuple[int, int],
    dynamic_inputs: bool,
    scale: str,
    has_exponents: bool = False,
    spacer: tuple[int, ...] = (),
) -> Scheme:
    """The block FP8 scheme under a writer's name for the scales.

    `has_exponents` says that these may be E8M0. `spacer` follows each axis of their shape.
    """
    rows, columns = block

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        return {
            "values": Stored(f"{module}.weight", (outputs, inputs), torch.float8_e4m3fn),
            "scales": Stored(
                f"{module}.{scale}",
                (-(-outputs // rows), *spacer, -(-inputs // columns), *spacer),
                other_dtypes=_EXPONENTS if has_exponents else (),
                cut=functools.partial(_for_each_row, rows, columns),
            ),
        }

    return Scheme(
        format="fp8_block", group_size=columns, dynamic_inputs=dynamic_inputs, spell=spell
    )


@functools.cache
def _for_each_row(
    rows: int, columns: int, outputs: range, inputs: range
) -> Callable[[Tensor], Tensor]:
    """Give each of those outputs the scales of its blocks."""

    def convert(stored: Tensor) -> Tensor:
        scales = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
        taken = scales.float().flatten(2)[..., inputs.start // columns : -(-inputs.stop // columns)]
        return taken[:, torch.arange(outputs.start, outputs.stop, device=stored.device) // rows]

    return convert


def mxfp4(codes: str, scales: str, in_blocks: bool = False) -> Scheme:
    """The MXFP4 scheme under a writer's suffixes. `in_blocks` gives each block's codes an axis."""

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        blocks = (outputs, inputs // MXFP4_BLOCK)
        pairs = (*blocks, MXFP4_BLOCK // 2) if in_blocks else (outputs, inputs // 2)
        return {
            "codes": Stored(module + codes, pairs, torch.uint8),
            "exponents": Stored(
                module + scales, blocks, torch.uint8, _bytes, other_dtypes=_EXPONENTS, rule=_NOT_NAN
            ),
        }

    return Scheme(format="mxfp4", spell=spell)


def _bytes(exponents: Tensor) -> Tensor:
    return exponents.view(torch.uint8)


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
