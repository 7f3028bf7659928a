"""Rotary frequencies from a config, in either of transformers' spellings."""

import math
from collections.abc import Callable
from typing import Self

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config


@attrs.frozen
class Rope:
    dim: int
    """How many of a head's values are rotated."""

    theta: float
    stretch: Callable[[Tensor], Tensor]

    @classmethod
    def read(cls, config: Config, head_dim: int, default_share: float) -> Self:
        rope = config.section(config.spelling("rope_scaling", "rope_parameters"))
        if "rope_parameters" in config and config.section("rope_parameters").values != rope.values:
            raise config.refusal("rope_scaling and rope_parameters disagree; keep one of them")

        def setting(key: str, default: float) -> float:
            return rope.number(key, config.number(key, default))

        share = setting("partial_rotary_factor", default_share)
        if default_share == 1 != share:  # transformers would ignore it
            raise config.refusal(f"partial_rotary_factor {share} is not supported in this family")
        dim = int(head_dim * share)
        if dim % 2 or not 0 < dim <= head_dim:
            raise config.refusal(f"cannot rotate {dim} of a head's {head_dim} values")
        return cls(dim, setting("rope_theta", 10000.0), _stretch(rope))

    def frequencies(self) -> Tensor:
        """Radians per position for each rotated pair, in float32 as models were trained."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim
        return self.stretch(1 / self.theta**exponents)


def _stretch(rope: Config) -> Callable[[Tensor], Tensor]:
    match rope.text(rope.spelling("rope_type", "type"), "default"):
        case "default":
            return lambda frequencies: frequencies
        case "linear":
            factor = rope.number("factor")
            return lambda frequencies: frequencies / factor
        case "llama3":
            return _llama3(rope)
        case other:
            raise rope.refusal(
                f"the rope type {other!r} is not supported; default, linear and llama3 are"
            )


def _llama3(rope: Config) -> Callable[[Tensor], Tensor]:
    """Pairs that turn often within the trained length stay, and slow ones are stretched."""
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast <= slow:
        raise rope.refusal("high_freq_factor must be above low_freq_factor")
    trained, factor = rope.count("original_max_position_embeddings"), rope.number("factor")

    def stretch(frequencies: Tensor) -> Tensor:
        turns = frequencies * trained / math.tau
        kept = ((turns - slow) / (fast - slow)).clamp(0, 1)
        return torch.lerp(frequencies / factor, frequencies, kept)

    return stretch
