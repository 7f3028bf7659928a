"""config.json, with checked access to its values."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs

from core.checkpoint.repository import Repository, no_config
from core.errors import ArchfitError

MAX_COUNT = 2**63 - 1
MIN_NUMBER, MAX_NUMBER = 1e-15, 1e15
"""Bounds on a config's numbers, chosen so that the square of either still fits a float32."""

_OUTER = ("model_type", "architectures", "tie_word_embeddings", "dtype", "quantization_config")
"""Keys that describe the whole checkpoint. For these the top level overrides `text_config`."""

_RENAMED = {"torch_dtype": "dtype", "compression_config": "quantization_config"}
"""Old keys and their new names. Tools copy an old key unread, so the new one wins over it."""


@attrs.frozen
class Config:
    """A config's values. A null counts as absent, and an absent value needs a default."""

    values: Mapping[str, Any]
    origin: str
    consulted: set[str] = attrs.field(factory=set, kw_only=True, eq=False, repr=False)
    """The keys that have been read. They show which settings a family takes into account."""

    @classmethod
    def of_file(cls, repository: Repository, name: str) -> Self | None:
        values = repository.read_json(name)
        return None if values is None else cls(values, f"the {name} of {repository.name}")

    @classmethod
    def read(cls, repository: Repository) -> Self:
        """The language model's config, with `text_config` laid over the top level."""
        if (top := cls.of_file(repository, "config.json")) is None:
            raise no_config(repository.name, [path.name for path in repository.folder.glob("*")])
        text = top.section("text_config")
        outer, inner = _settings(top.values), _settings(text.values)
        nulls = dict.fromkeys([*top.values, *text.values])
        merged = outer | inner | {key: outer[key] for key in _OUTER if key in outer}
        return cls(nulls | merged, top.origin)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def is_null(self, key: str) -> bool:
        """Whether the key is an explicit null.

        For a few keys that means "none", not the default.
        """
        return key in self.values and key not in self

    def spelling(self, key: str, synonym: str) -> str:
        """Return whichever of a value's two names the config uses. If both, they must agree."""
        if key in self and synonym in self and self.values[key] != self.values[synonym]:
            raise self.refusal(f"{self.quote(key)} and {self.quote(synonym)} disagree")
        return synonym if synonym in self and key not in self else key

    def count(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        def valid(value: Any) -> bool:
            return _is_whole(value) and value >= least

        value = self._get(key, default, f"a whole number of at least {least}", valid)
        if value > most:
            raise self.refusal(f"{key} is {reprlib.repr(value)}, and the limit is {most}")
        return int(value)

    def number(self, key: str, default: float | None = None, least: float = MIN_NUMBER) -> float:
        def valid(value: Any) -> bool:
            return _is_number(value) and least <= value <= MAX_NUMBER

        return float(self._get(key, default, f"a number from {least:g} to {MAX_NUMBER:g}", valid))

    def numbers(self, key: str) -> list[float]:
        found = self._get(key, None, "a list of numbers", lambda value: type(value) is list)
        return [Config({key: value}, self.origin).number(key) for value in found]

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: type(value) is str))

    def choice(self, key: str, *supported: str) -> str:
        """One of the supported texts, in lower case. The first is the default."""
        if (found := self.text(key, supported[0]).lower()) not in supported:
            known = ", ".join(supported)
            raise self.refusal(f"{self.quote(key)} is not supported; these are: {known}")
        return found

    def items(self, key: str, kind: type) -> list[Any]:
        """A list of values of one type. A lone value is a list of one."""

        def valid(value: Any) -> bool:
            return all(_is_whole(v) if kind is int else type(v) is kind for v in _listed(value))

        found = self._get(key, [], f"a list of {kind.__name__} values", valid)
        return list(map(kind, _listed(found)))

    def flattened(self, key: str) -> list[str]:
        """A list of strings, which may be grouped into lists."""
        lists = _listed(self.values[key]) if key in self else []
        values = {key: [value for each in lists for value in _listed(each)]}
        return Config(values, self.origin).items(key, str)

    def section(self, key: str) -> "Config":
        values = self._get(key, {}, "an object", lambda value: type(value) is dict)
        return Config(values, f"{key} in {self.origin}")

    def under(self, overrides: "Config") -> "Config":
        """These values, with those of `overrides` laid over them."""
        given = {key: value for key, value in overrides.values.items() if value is not None}
        return Config({**self.values, **given}, overrides.origin)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """The same config, with values for the keys that it leaves out. A null stays a null."""
        return attrs.evolve(self, values={**defaults, **self.values})

    def require(self, key: str, value: object) -> None:
        """Refuse a config that sets the key to anything else."""
        if key in self and self.values[key] != value:
            raise self.refusal(f"{self.quote(key)} is not supported in this family")

    def quote(self, key: str) -> str:
        return f"{key} {reprlib.repr(self.values[key])}"

    def cite(self, *keys: str) -> str:
        """Say where the config is and what it has for the keys, to explain an expectation."""
        said = (self.quote(key) if key in self else f"no {key}" for key in keys)
        return f"{self.origin} has {', '.join(said)}"

    def refusal(self, problem: str) -> ArchfitError:
        return ArchfitError(f"{self.origin}: {problem}")

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        self.consulted.add(key)
        if key not in self:
            if default is None:
                raise self.refusal(f"{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.refusal(f"{key} must be {kind}, not {reprlib.repr(self.values[key])}")
        return self.values[key]


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the nulls, and give old keys their new names."""
    found = {key: value for key, value in values.items() if value is not None}
    return {new: found.pop(old) for old, new in _RENAMED.items() if old in found} | found


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value % 1 == 0


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
