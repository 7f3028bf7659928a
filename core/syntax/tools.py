"""The tools that a reply may call."""

import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from core.errors import ArchfitError

MAX_TOOLS = 2048
_SHAPES = {"properties": Mapping, "required": list | tuple}


@attrs.frozen
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments, which are an object."""

    is_strict: bool = False
    """Whether a grammar must enforce all of the schema, and not only as much as it can."""


def tools_of(schemas: Iterable[Mapping[str, Any]]) -> dict[str, Tool]:
    """Check tools in OpenAI's form, with or without the `function` around them."""
    tools: dict[str, Tool] = {}
    for tool in map(_tool_of, schemas):
        if tools.setdefault(tool.name, tool) != tool:
            raise ArchfitError(f"two different tools are named {tool.name!r}")
        if len(tools) > MAX_TOOLS:
            raise ArchfitError(f"there are more tools than the limit of {MAX_TOOLS:,}")
    return tools


def parse_json(text: str) -> Any:
    """Parse as strictly as other languages do. Any failure is a ValueError."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number


def _tool_of(schema: Mapping[str, Any]) -> Tool:
    function = schema.get("function", schema)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and name):
        raise ArchfitError(f"a tool needs a name, and {reprlib.repr(schema)} has none")
    parameters = function.get("parameters")
    if parameters is None:
        parameters = {"properties": {}, "additionalProperties": False}
    if not (
        isinstance(parameters, Mapping)
        and parameters.get("type", "object") == "object"
        and all(isinstance(parameters.get(key), kind | None) for key, kind in _SHAPES.items())
    ):
        raise ArchfitError(
            f"the parameters of the tool {name!r} must be the JSON schema of an object, "
            f"not {reprlib.repr(parameters)}"
        )
    given = {key: value for key, value in parameters.items() if value is not None}
    return Tool(name, given | {"type": "object"}, is_strict=function.get("strict") is True)
