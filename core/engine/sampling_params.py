"""The keywords of `generate`, `stream` and `submit` that shape a reply, checked."""

import contextlib
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypedDict

import attrs

from core.checkpoint import Config, Repository
from core.errors import ArchfitError, require_count
from core.text.conversation import Tools
from core.text.tool_calling import ToolChoice

_MAX_BIAS = 1e6
_CHECKPOINT_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

# The loop does this work between steps, so more of it would slow every other reply.
_MAX_LOGPROBS, _MAX_STOPS, _MAX_STOP_LENGTH = 20, 256, 1000
_MAX_SALT_LENGTH = 1000


class Keywords(TypedDict, total=False):
    """The keywords as callers write them, for editors and type checkers."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    ignore_eos: bool
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Any
    regex: str | None
    tools: Tools | None
    tool_choice: ToolChoice
    template_args: Mapping[str, Any] | None
    cache_salt: str | None


def require_known(keywords: Iterable[str]) -> None:
    known = ["max_new_tokens", *Keywords.__annotations__]
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"unexpected keyword {unknown[0]!r}; the keywords are {', '.join(known)}")


def _number(name: str, value: Any, kind: str, is_valid: Callable[[float], bool]) -> float:
    with contextlib.suppress(OverflowError):  # an int beyond any float
        if isinstance(value, Real) and is_valid(float(value)):
            return float(value)
    raise ArchfitError(f"{name} must be {kind}, not {reprlib.repr(value)}")


def _between(name: str, least: float, most: float, *, default: float) -> Any:
    """A field that takes the numbers of a range."""

    def convert(value: Any) -> float:
        kind = f"from {least:g} to {most:g}"
        return _number(name, value, kind, lambda number: least <= number <= most)

    return attrs.field(default=default, converter=convert)


def _optional_count(name: str, most: float = math.inf) -> Any:
    """A field that takes None, or a whole number."""

    def convert(value: Any) -> int | None:
        count = None if value is None else require_count(name, value, least=0)
        if count and count > most:
            raise ArchfitError(f"{name} must be at most {most}, not {reprlib.repr(count)}")
        return count

    return attrs.field(default=None, converter=convert)


def _max_new_tokens(value: Any) -> int:
    return require_count("max_new_tokens", value)


def _temperature(value: Any) -> float:
    return _number("temperature", value, "0 or more", lambda number: 0 <= number < math.inf)


def _top_k(value: Any) -> int:
    return require_count("top_k", 0 if value is None else value, least=0)


def _top_p(value: Any) -> float:
    return _number("top_p", value, "above 0 and at most 1", lambda number: 0 < number <= 1)


def _logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping | None):
        raise ArchfitError(f"logit_bias must map token ids to numbers, not {reprlib.repr(value)}")
    kind = f"a number up to {_MAX_BIAS:g}, or -inf"
    return {
        require_count("a token id in logit_bias", token, least=0): _number(
            f"logit_bias[{token}]", bias, kind, lambda number: number <= _MAX_BIAS
        )
        for token, bias in (value or {}).items()
    }


def _listed(value: Any) -> list[Any]:
    """None is an empty list, and a lone value a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]


def _stop(value: Any) -> tuple[str, ...]:
    strings = _listed(value)
    for string in strings:
        if not (isinstance(string, str) and string):
            raise ArchfitError(f"stop takes strings that are not empty, not {reprlib.repr(string)}")
    if len(strings) > _MAX_STOPS or any(len(string) > _MAX_STOP_LENGTH for string in strings):
        raise ArchfitError(
            f"stop takes at most {_MAX_STOPS} strings, of {_MAX_STOP_LENGTH} characters each"
        )
    return tuple(sorted(set(strings)))


def _stop_token_ids(value: Any) -> frozenset[int]:
    return frozenset(require_count("a stop token id", token, least=0) for token in _listed(value))


def _cache_salt(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and 0 < len(value) <= _MAX_SALT_LENGTH):
        return value
    raise ArchfitError(f"cache_salt must be a string of 1 to {_MAX_SALT_LENGTH} characters")


@attrs.frozen(kw_only=True)
class SamplingParams:
    """docs/generation.md explains them. They are plain data, which other ranks can be sent."""

    max_new_tokens: int = attrs.field(default=128, converter=_max_new_tokens)
    temperature: float = attrs.field(default=0.0, converter=_temperature)
    top_k: int = attrs.field(default=None, converter=_top_k)
    top_p: float = attrs.field(default=1.0, converter=_top_p)
    min_p: float = _between("min_p", 0, 1, default=0.0)
    repetition_penalty: float = _between("repetition_penalty", 0.01, 100, default=1.0)
    presence_penalty: float = _between("presence_penalty", -100, 100, default=0.0)
    frequency_penalty: float = _between("frequency_penalty", -100, 100, default=0.0)
    logit_bias: dict[int, float] = attrs.field(default=None, converter=_logit_bias)
    seed: int | None = _optional_count("seed")
    ignore_eos: bool = attrs.field(default=False, converter=bool)
    stop: tuple[str, ...] = attrs.field(default=None, converter=_stop)
    stop_token_ids: frozenset[int] = attrs.field(default=None, converter=_stop_token_ids)
    logprobs: int | None = _optional_count("logprobs", _MAX_LOGPROBS)
    prompt_logprobs: int | None = _optional_count("prompt_logprobs", _MAX_LOGPROBS)
    cache_salt: str | None = attrs.field(default=None, converter=_cache_salt, repr=False)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def require_within(self, vocabulary: int) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(self, name), default=0)) >= vocabulary:
                raise ArchfitError(
                    f"{name} has the token id {token}, which is out of range: "
                    f"the vocabulary is 0 to {vocabulary - 1}"
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name) or 0) > vocabulary:
                raise ArchfitError(f"{name} is {count}, and the vocabulary has {vocabulary} tokens")


def checkpoint_defaults(repository: Repository) -> dict[str, Any]:
    """Return the sampling settings of generation_config.json, as checked keywords."""
    config = Config.of_file(repository, "generation_config.json")
    if config is None:
        return {}
    settings = {key: config.values[key] for key in _CHECKPOINT_SETTINGS if key in config}
    if not config.flag("do_sample", True):
        settings["temperature"] = 0.0
    if "top_k" in settings:  # Some files turn it off with -1.
        settings["top_k"] = max(0, config.count("top_k", least=-1))
    try:
        params = SamplingParams(**settings)
    except ArchfitError as error:
        raise config.refusal(str(error)) from None
    return {key: getattr(params, key) for key in settings}
