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
_YARN_KEYS = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"}
_TRAINED = "original_max_position_embeddings"


@attrs.frozen
class _Linear:
    factor: float

    def __call__(self, frequencies: Tensor, theta: float) -> Tensor:
        return frequencies / self.factor


@attrs.frozen
class _Llama3:
    """Llama 3's rope scaling: high frequencies are kept, and low ones divided by `factor`."""

    factor: float
    trained: int
    slow: float
    fast: float

    def __call__(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = frequencies * self.trained / math.tau
        kept = ((turns - self.slow) / (self.fast - self.slow)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


@attrs.frozen(kw_only=True)
class _Yarn:
    """YaRN: like Llama 3's scaling, but the ramp is linear in a pair's index.

    Pairs that turn more than `fast` times in the trained context are kept, and those that turn
    fewer than `slow` times are divided by `factor`.
    """

    factor: float
    trained: int
    slow: float
    fast: float
    truncate: bool
    """Whether the ramp is widened to whole indices."""

    attention_factor: float

    def __call__(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        start, end = (
            pairs * math.log(self.trained / (turns * math.tau), theta)
            for turns in (self.fast, self.slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        # The upper bound counts values and not pairs, as it did when the models were trained.
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        indices = torch.arange(pairs, dtype=torch.float32, device=frequencies.device)
        divided = ((indices - start) / (end - start or 1e-3)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.factor, divided)


_Stretch = _Linear | _Llama3 | _Yarn


@attrs.frozen
class Rope:
    dim: int
    """How many of a head's values are rotated."""

    theta: float
    stretch: _Stretch

    @classmethod
    def read(cls, config: Config, head_dim: int, default_share: float) -> Self:
        old, new = config.section("rope_scaling"), config.section("rope_parameters")
        ropes = set()
        for rope in [section for section in (old, new) if section.values] or [new]:
            dim = _dim(config, rope, head_dim, default_share)
            theta = _holder("rope_theta", config, rope).number("rope_theta", 10000.0, least=1)
            if isinstance(stretch := _stretch(config, rope), _Yarn) and theta == 1:
                raise rope.refusal("YaRN needs a rope_theta above 1")
            ropes.add(cls(dim, theta, stretch))
        if len(ropes) > 1:
            raise config.refusal("rope_scaling and rope_parameters disagree; keep one of them")
        return ropes.pop()

    @property
    def attention_factor(self) -> float:
        """What the rotated values of q and k are multiplied by."""
        return self.stretch.attention_factor if isinstance(self.stretch, _Yarn) else 1.0

    def frequencies(self) -> Tensor:
        """Radians per position for each rotated pair, in float32 as models were trained."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim
        return self.stretch(1 / self.theta**exponents, self.theta)


def stretched_length(config: Config, stated: int) -> int:
    """The context length after linear scaling or YaRN. Most configs state the unscaled one."""
    rope = config.section("rope_scaling")
    rope = rope if rope.values else config.section("rope_parameters")
    if isinstance(stretch := _stretch(config, rope), _Llama3) or stretch.factor <= 1:
        return stated
    trained = stretch.trained if isinstance(stretch, _Yarn) else rope.count(_TRAINED, stated)
    return max(stated, int(trained * stretch.factor))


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


def _stretch(config: Config, rope: Config) -> _Stretch:
    kind = rope.text(rope.spelling("rope_type", "type"), None if "factor" in rope else "default")
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise rope.refusal(
            f"the rope type {kind!r} is not supported; default, linear, llama3 and yarn are"
        )
    known = _KEYS | _YARN_KEYS if kind == "yarn" else _KEYS
    if unknown := [key for key in rope.values if key in rope and key not in known]:
        raise rope.refusal(f"{rope.quote(unknown[0])} is not supported")
    if kind == "yarn":
        return _yarn(config, rope)
    if kind != "llama3":
        return _Linear(rope.number("factor") if kind == "linear" else 1.0)
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast <= slow:
        raise rope.refusal("high_freq_factor must be above low_freq_factor")
    trained = _holder(_TRAINED, config, rope).count(_TRAINED)
    return _Llama3(rope.number("factor"), trained, slow, fast)


def _yarn(config: Config, rope: Config) -> _Yarn:
    """As in transformers, a beta or an mscale of 0 counts as absent, and a null truncate as off."""
    holder, stated = _holder(_TRAINED, config, rope), "max_position_embeddings"
    trained = holder.count(_TRAINED) if _TRAINED in holder else config.count(stated)
    if "factor" in rope or _TRAINED not in holder:
        factor = rope.number("factor", least=1)
    elif (factor := config.count(stated) / trained) < 1:
        raise rope.refusal(f"factor is missing, and {holder.quote(_TRAINED)} is above {stated}")
    slow, fast, mscale, all_dim = (
        rope.number(key, 0, least=0)
        for key in ("beta_slow", "beta_fast", "mscale", "mscale_all_dim")
    )
    slow, fast = slow or 1.0, fast or 32.0
    if fast < slow:
        raise rope.refusal("beta_fast must not be below beta_slow")
    growth = 0.1 * math.log(factor)
    usual = (1 + growth * mscale) / (1 + growth * all_dim) if mscale and all_dim else 1 + growth
    return _Yarn(
        factor=factor,
        trained=trained,
        slow=slow,
        fast=fast,
        truncate=rope.flag("truncate", not rope.is_null("truncate")),
        attention_factor=rope.number("attention_factor", usual),
    )


def _holder(key: str, config: Config, rope: Config) -> Config:
    """Return the config that holds `key`: the rope section or the one around it.

    If both do they must agree, because versions of transformers differ in which they prefer.
    """
    if key in rope and key in config and rope.values[key] != config.values[key]:
        raise rope.refusal(f"{rope.quote(key)} and the outer {config.quote(key)} disagree")
    return config if key in config else rope
