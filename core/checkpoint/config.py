"""config.json, with checked access to its values."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs

from core.checkpoint.repository import Repository
from core.errors import ArchfitError


@attrs.frozen
class Config:
    """A null counts as absent. Without a default, an absent value is an error."""

    values: Mapping[str, Any]
    origin: str

    @classmethod
    def read(cls, repository: Repository) -> Self:
        """The language model's config, with `text_config` laid over the top level."""
        values = repository.read_json("config.json")
        if values is None:
            raise repository.lacks("config.json")
        top = cls(values, f"the config.json of {repository.name}")
        text = top.section("text_config").values
        merged = {**values, **{key: value for key, value in text.items() if value is not None}}
        # The outer model is the one whose family and head count.
        outer = {key: values[key] for key in ("model_type", "tie_word_embeddings") if key in top}
        return cls(merged | outer, top.origin)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """Whichever of a value's names is in use."""
        return next((key for key in keys if key in self), keys[0])

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        def valid(value: Any) -> bool:
            return _is_number(value) and value == int(value) and value >= least

        return int(self._get(key, default, f"a whole number of at least {least}", valid))

    def number(self, key: str, default: float | None = None) -> float:
        kind = "a positive number"
        return float(self._get(key, default, kind, lambda value: _is_number(value) and value > 0))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: type(value) is str))

    def items(self, key: str, kind: type) -> list[Any]:
        """A list of values of one type. A lone value is a list of one."""

        def valid(value: Any) -> bool:
            return all(type(item) is kind for item in _listed(value))

        return _listed(self._get(key, [], f"a list of {kind.__name__} values", valid))

    def section(self, key: str) -> "Config":
        values = self._get(key, {}, "an object", lambda value: type(value) is dict)
        return Config(values, f"{key} in {self.origin}")

    def refusal(self, problem: str) -> ArchfitError:
        return ArchfitError(f"{self.origin}: {problem}")

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise self.refusal(f"{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.refusal(f"{key} must be {kind}, not {self.values[key]!r}")
        return self.values[key]


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
