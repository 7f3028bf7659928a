"""The `json_schema` and `regex` keywords, checked and turned into plain data."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import attrs

from core.errors import ArchfitError, summarize
from core.syntax import Tool

MAX_CHARACTERS = 100_000
_MAX_INTEGER = 2**53
_UNSUPPORTED_REGEX = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-around, and backreferences
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$schema", "$defs"}


class Grammar(NamedTuple):
    keyword: Literal["json_schema", "regex", "tools"]
    source: str
    """The regex, the Lark rules of tool calls, or the schema as compact JSON.

    A schema's keys keep their order, which a reply follows.
    """

    tags: tuple[str, ...] = ()
    """What the rules `tag_0`, `tag_1` and so on must match."""


def grammar_of(json_schema: object, regex: object) -> Grammar | None:
    """Check what needs no tokenizer. Compiling the grammar finds the rest."""
    if json_schema is not None and regex is not None:
        raise ArchfitError("pass json_schema or regex, not both")
    if json_schema is not None:
        return Grammar("json_schema", _checked_schema(json_schema))
    return None if regex is None else Grammar("regex", _checked_regex(regex))


def enforceable(tool: Tool) -> Tool:
    """Return the tool with the checked schema that a grammar is to enforce."""
    name = f"the schema of the tool {tool.name!r}"
    plain = tool.parameters
    if not tool.is_strict:
        try:
            plain = json.loads(_dumped(plain, name), object_hook=_without_obstacles)
        except (TypeError, ValueError, RecursionError) as error:
            raise ArchfitError(f"{name} is not JSON: {summarize(error)}") from None
    schema = json.loads(_checked_schema(plain, name))
    # A schema allows any further argument unless it says otherwise, but no function takes one.
    is_plain = "properties" in schema and schema.keys() <= _PLAIN_OBJECT_KEYS
    if is_plain and set(map(str, schema.get("required", ()))) <= schema["properties"].keys():
        schema["additionalProperties"] = False
    return attrs.evolve(tool, parameters=schema)


def _without_obstacles(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop the patterns and the numbers that llguidance refuses even when it is lenient."""
    return {
        key: value
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _UNSUPPORTED_REGEX.search(value))
        and not (isinstance(value, int | float) and abs(value) >= _MAX_INTEGER - 1)
    }


def _checked_regex(regex: object) -> str:
    if not isinstance(regex, str):
        raise ArchfitError(f"regex must be a string, not {type(regex).__name__}")
    _require_short("regex", len(regex))
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would accept it.
        raise ArchfitError("regex ends with a backslash that escapes nothing")
    try:
        return regex.encode().decode()
    except UnicodeEncodeError as error:
        raise ArchfitError(f"regex is not valid text: {summarize(error)}") from None


def _checked_schema(given: Any, name: str = "json_schema") -> str:
    """Return it as compact JSON. Errors call it `name`."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        try:
            given = given.model_json_schema()
        except Exception as error:
            raise ArchfitError(f"{given.__name__} gives no schema: {summarize(error)}") from error
    try:
        text = given if isinstance(given, str) else _dumped(given, name)
        _require_short(name, len(text))
        schema = json.loads(text, parse_int=functools.partial(_exact_integer, name))
        source = _dumped({} if schema is True else schema, name).encode().decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ArchfitError(f"{name} is not JSON: {summarize(error)}") from None
    if schema is not True and not isinstance(schema, dict):
        raise ArchfitError(f"{name} must be an object or true, not {source:.40}")
    if schema is not True and "x-guidance" in schema:
        raise ArchfitError(f"{name} cannot set x-guidance, which could loosen its checks")
    return source


def _dumped(schema: object, name: str) -> str:
    """Write piece by piece, so that a huge schema is refused before it has been written."""
    encoder = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict
    )
    pieces, length = [], 0
    for piece in encoder.iterencode(schema):
        _require_short(name, length := length + len(piece))
        pieces.append(piece)
    return "".join(pieces)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it has a value of type {type(value).__name__}")
    return dict(value)


def _exact_integer(name: str, digits: str) -> int:
    """llguidance reads numbers as doubles, and would enforce a rounded bound or constant."""
    if abs(value := int(digits)) > _MAX_INTEGER:
        raise ArchfitError(f"{name} has the integer {digits:.40}, and the limit is 2**53")
    return value


def _require_short(keyword: str, length: int) -> None:
    if length > MAX_CHARACTERS:
        raise ArchfitError(f"{keyword} is longer than the limit of {MAX_CHARACTERS:,} characters")
