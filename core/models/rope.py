"""Rotary frequencies from a config, in either of transformers' spellings."""

import math
from typing import Self

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config

_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    *("mrope_section", "mrope_interleaved"),  # Text has the same position on all of M-RoPE's axes.
}


@attrs.frozen
class _Linear:
    factor: float

    def __call__(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


@attrs.frozen
class _Llama3:
    """Llama 3's rope scaling: high frequencies are kept, and low ones divided by `factor`."""

    factor: float
    trained: int
    slow: float
    fast: float

    def __call__(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * self.trained / math.tau
        kept = ((turns - self.slow) / (self.fast - self.slow)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


@attrs.frozen
class Rope:
    dim: int
    """How many of a head's values are rotated."""

    theta: float
    stretch: _Linear | _Llama3

    @classmethod
    def read(cls, config: Config, head_dim: int, default_share: float) -> Self:
        old, new = config.section("rope_scaling"), config.section("rope_parameters")
        ropes = set()
        for rope in [section for section in (old, new) if section.values] or [new]:
            dim = _dim(config, rope, head_dim, default_share)
            theta = _holder("rope_theta", config, rope).number("rope_theta", 10000.0, least=1)
            ropes.add(cls(dim, theta, _stretch(config, rope)))
        if len(ropes) > 1:
            raise config.refusal("rope_scaling and rope_parameters disagree; keep one of them")
        return ropes.pop()

    def frequencies(self) -> Tensor:
        """Radians per position for each rotated pair, in float32 as models were trained."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim
        return self.stretch(1 / self.theta**exponents)


def stretched_length(config: Config, stated: int) -> int:
    """The context length after linear rope scaling. Most configs still state the unscaled one."""
    rope = config.section("rope_scaling")
    rope = rope if rope.values else config.section("rope_parameters")
    if not isinstance(stretch := _stretch(config, rope), _Linear) or stretch.factor <= 1:
        return stated
    return max(stated, int(rope.count("original_max_position_embeddings", stated) * stretch.factor))


def _dim(config: Config, rope: Config, head_dim: int, default_share: float) -> int:
    key = "partial_rotary_factor"
    # transformers writes its default beside the section, whatever is inside it.
    share = rope.number(key, 1.0 if config.is_null(key) else config.number(key, default_share))
    if default_share == 1 != share:  # transformers would ignore it
        raise config.refusal(f"{key} {share} is not supported in this family")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise config.refusal(f"cannot rotate {dim} of a head's {head_dim} values")
    return dim


def _stretch(config: Config, rope: Config) -> _Linear | _Llama3:
    kind = rope.text(rope.spelling("rope_type", "type"), None if "factor" in rope else "default")
    if kind not in ("default", "linear", "llama3"):
        raise rope.refusal(
            f"the rope type {kind!r} is not supported; default, linear and llama3 are"
        )
    if unknown := [key for key in rope.values if key in rope and key not in _KEYS]:
        raise rope.refusal(f"{rope.quote(unknown[0])} is not supported")
    if kind != "llama3":
        return _Linear(rope.number("factor") if kind == "linear" else 1.0)
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast <= slow:
        raise rope.refusal("high_freq_factor must be above low_freq_factor")
    key = "original_max_position_embeddings"
    return _Llama3(rope.number("factor"), _holder(key, config, rope).count(key), slow, fast)


def _holder(key: str, config: Config, rope: Config) -> Config:
    """Return the config that holds `key`: the rope section or the one around it.

    If both do they must agree, because versions of transformers differ in which they prefer.
    """
    if key in rope and key in config and rope.values[key] != config.values[key]:
        raise rope.refusal(f"{rope.quote(key)} and the outer {config.quote(key)} disagree")
    return config if key in config else rope
