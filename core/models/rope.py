"""Rotary frequencies from a config, in either of transformers' spellings."""

import math
from collections.abc import Collection
from typing import Self

import attrs
import torch
from torch import Tensor

from core.checkpoint.config import Config

USUAL_THETA = 10000.0

_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    *("mrope_section", "mrope_interleaved"),  # Text has the same position on all of M-RoPE's axes.
}
_YARN_KEYS = {"attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate"}
_OWN_KEYS = {
    "default": set(),
    "linear": set(),
    "llama3": set(),
    "yarn": _YARN_KEYS,
    "longrope": {"attention_factor", "short_factor", "long_factor"},
    "proportional": set(),
}
"""The rope types, each with the keys that only it has."""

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


@attrs.frozen
class _LongRope:
    """Phi's scaling within the trained context, where each pair has a factor of its own."""

    short_factors: tuple[float, ...]
    attention_factor: float

    def __call__(self, frequencies: Tensor, theta: float) -> Tensor:
        return frequencies / frequencies.new_tensor(self.short_factors)


@attrs.frozen
class _Proportional:
    """The frequencies and the pairing are a whole head's, but only the first pairs turn."""

    share: float
    factor: float

    def __call__(self, frequencies: Tensor, theta: float) -> Tensor:
        frequencies[int(self.share * len(frequencies)) :] = 0
        return frequencies / self.factor


_Stretch = _Linear | _Llama3 | _Yarn | _LongRope | _Proportional


@attrs.frozen
class Rope:
    dim: int
    """How many of a head's values are rotated."""

    theta: float
    stretch: _Stretch

    @classmethod
    def read(
        cls,
        config: Config,
        head_dim: int,
        usual_share: float | None = None,
        usual_theta: float = USUAL_THETA,
        family_keys: Collection[str] = (),
    ) -> Self:
        """Without a `usual_share`, only whole heads are rotated.

        A key of the rope section is refused unless its type has it, or it is in `family_keys`.
        """
        old, new = config.section("rope_scaling"), config.section("rope_parameters")
        ropes = set()
        for rope in [section for section in (old, new) if section.values] or [new]:
            kind = _kind(rope)
            known = {*_KEYS, *_OWN_KEYS[kind], *family_keys}
            if unknown := [key for key in rope.values if key in rope and key not in known]:
                raise rope.refusal(f"{rope.quote(unknown[0])} is not supported")
            dim = head_dim if kind == "proportional" else _dim(config, rope, head_dim, usual_share)
            theta = _holder("rope_theta", config, rope).number("rope_theta", usual_theta, least=1)
            if isinstance(stretch := _stretch(config, rope), _Yarn) and theta == 1:
                raise rope.refusal("YaRN needs a rope_theta above 1")
            if isinstance(stretch, _LongRope) and len(stretch.short_factors) != dim // 2:
                raise rope.refusal(f"short_factor must list {dim // 2} numbers, one for each pair")
            ropes.add(cls(dim, theta, stretch))
        if len(ropes) > 1:
            raise config.refusal("rope_scaling and rope_parameters disagree; keep one of them")
        return ropes.pop()

    @property
    def attention_factor(self) -> float:
        """What the rotated values of q and k are multiplied by."""
        stretch = self.stretch
        return stretch.attention_factor if isinstance(stretch, _Yarn | _LongRope) else 1.0

    def frequencies(self) -> Tensor:
        """Radians per position for each rotated pair, in float32 as models were trained."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim
        return self.stretch(1 / self.theta**exponents, self.theta)


def stretched_length(config: Config, stated: int) -> int:
    """The context length after linear scaling or YaRN. Most configs state the unscaled one."""
    stretch = _stretch(config, rope := rope_section(config))
    if not isinstance(stretch, _Linear | _Yarn) or stretch.factor <= 1:
        return stated
    trained = stretch.trained if isinstance(stretch, _Yarn) else rope.count(_TRAINED, stated)
    return max(stated, int(trained * stretch.factor))


def short_rope_span(config: Config) -> int | None:
    """For LongRoPE, the longest sequence that takes its short factors.

    A longer one takes the long factors at every position, so all of its keys would change.
    """
    rope = rope_section(config)
    return _holder(_TRAINED, config, rope).count(_TRAINED) if _kind(rope) == "longrope" else None


def rope_section(config: Config) -> Config:
    rope = config.section("rope_scaling")
    return rope if rope.values else config.section("rope_parameters")


def _dim(config: Config, rope: Config, head_dim: int, usual_share: float | None) -> int:
    key = "partial_rotary_factor"
    # transformers writes its default beside the section, whatever is inside it.
    share = rope.number(key, 1.0 if config.is_null(key) else config.number(key, usual_share or 1))
    if usual_share is None and share != 1:  # transformers would ignore it
        raise config.refusal(f"{key} {share} is not supported in this family")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise config.refusal(f"cannot rotate {dim} of a head's {head_dim} values")
    return dim


def _kind(rope: Config) -> str:
    kind = rope.text(rope.spelling("rope_type", "type"), None if "factor" in rope else "default")
    kind = "longrope" if kind == "su" else kind  # Phi-3's first name for it
    if kind not in _OWN_KEYS:
        known = ", ".join(_OWN_KEYS)
        raise rope.refusal(f"the rope type {kind!r} is not supported; these are: {known}")
    return kind


def _stretch(config: Config, rope: Config) -> _Stretch:
    match _kind(rope):
        case "linear":
            return _Linear(rope.number("factor"))
        case "llama3":
            return _llama3(config, rope)
        case "yarn":
            return _yarn(config, rope)
        case "longrope":
            return _longrope(config, rope)
        case "proportional":
            key = "partial_rotary_factor"
            return _Proportional(rope.number(key, config.number(key, 1)), rope.number("factor", 1))
    return _Linear(1.0)


def _llama3(config: Config, rope: Config) -> _Llama3:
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


def _longrope(config: Config, rope: Config) -> _LongRope:
    trained = _holder(_TRAINED, config, rope).count(_TRAINED, least=2)
    factor = rope.number("factor", config.count("max_position_embeddings", trained) / trained)
    usual = math.sqrt(1 + math.log(max(factor, 1), trained))
    return _LongRope(tuple(rope.numbers("short_factor")), rope.number("attention_factor", usual))


def _holder(key: str, config: Config, rope: Config) -> Config:
    """Return the config that holds `key`: the rope section or the one around it.

    If both do they must agree, because versions of transformers differ in which they prefer.
    """
    if key in rope and key in config and rope.values[key] != config.values[key]:
        raise rope.refusal(f"{rope.quote(key)} and the outer {config.quote(key)} disagree")
    return config if key in config else rope
