"""AutoAWQ's GEMM layout: transposed, with eight outputs to a word in an order of its own."""

import torch
from torch import Tensor

from core.checkpoint.config import Config
from core.checkpoint.parameters import Stored
from core.checkpoint.quantization.names import Modules
from core.checkpoint.quantization.scheme import Quantization, Scheme
from core.ops.weights import nibbles


def read(settings: Config) -> Quantization:
    if (version := settings.text(settings.spelling("version", "format"), "gemm")).lower() != "gemm":
        raise settings.refusal(f"the AWQ version {version!r} is not supported; gemm is")
    if (bits := settings.count("bits", 4)) != 4:
        raise settings.refusal(f"AWQ with {bits} bits is not supported; 4 bits are")
    group = None if settings.values.get("group_size") == -1 else settings.count("group_size", 128)

    def spell(module: str, outputs: int, inputs: int) -> dict[str, Stored]:
        groups, words = inputs // (group or inputs), outputs // 8
        return {
            "codes": Stored(f"{module}.qweight", (inputs, words), torch.int32, _codes),
            "scales": Stored(f"{module}.scales", (groups, outputs), convert=torch.t),
            "zeros": Stored(f"{module}.qzeros", (groups, words), torch.int32, _by_output),
        }

    # This layout stores zero points whatever `zero_point` says, and never holds the head.
    skipped = [*settings.items("modules_to_not_convert", str), "lm_head"]
    return Quantization(
        default=Scheme(format="int4", group_size=group, zero_points=True, spell=spell),
        ignored=Modules(skipped, settings),
    )


def _by_output(words: Tensor) -> Tensor:
    """[n, outputs / 8] words as [outputs, n] values. A word holds outputs 0 2 4 6 1 3 5 7."""
    values = torch.unflatten(nibbles(words.view(torch.uint8)), 1, (-1, 2, 4))
    return values.permute(1, 3, 2, 0).flatten(0, 2)


def _codes(words: Tensor) -> Tensor:
    values = _by_output(words)
    return values[:, 0::2] | values[:, 1::2] << 4
