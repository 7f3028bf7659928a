"""The types that a JSON schema allows, for syntaxes whose values do not show their own."""

import ast
import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from core.syntax.tools import parse_json

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SCHEMAS = 4096
"""References can make a small schema endless."""


class Branch(NamedTuple):
    """One of the alternatives of a schema, with a single type."""

    type: str
    schema: Mapping[str, Any]


def branches_of(schema: object, root: Mapping[str, Any]) -> list[Branch]:
    """Split a schema's unions. One that says nothing of its type has a branch for each."""
    branches = []
    for each in islice(_alternatives(schema, root), _MAX_SCHEMAS):
        if each is None:
            continue
        values = [each["const"]] if "const" in each else each.get("enum")
        named = each.get("type") if isinstance(each.get("type"), list) else [each.get("type")]
        if isinstance(values, list):
            branches += [Branch(_TYPES.get(type(v), "string"), {"const": v}) for v in values]
        else:
            kinds = [kind for kind in _TYPES.values() if kind in (named or ())] or _TYPES.values()
            branches += [Branch(kind, {**each, "type": kind}) for kind in kinds]
    return branches or branches_of({}, root)


def types_of(branches: list[Branch]) -> set[str]:
    return {branch.type for branch in branches}


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow a reference within the same document, or an `allOf` with a single part."""
    target: Any = root
    match schema:
        case {"$ref": str(pointer)} if pointer.startswith("#"):
            keyword = "$ref"
            for step in pointer.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, Mapping) else None
        case {"allOf": [target]}:
            keyword = "allOf"
        case _:
            return schema if isinstance(schema, Mapping) else {}
    rest = {key: value for key, value in schema.items() if key != keyword}
    return {**target, **rest} if isinstance(target, Mapping) else rest


def as_json(text: str, types: set[str]) -> str:
    """Return the JSON for a bare value. Text that has none of the other types stays a string.

    Templates print `True` and `None` as Python does, so models write those too.
    """
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        try:
            value = parse_json(source := text.strip())
        except ValueError:
            value = parse_json(source := json.dumps(ast.literal_eval(source), ensure_ascii=False))
        kind = _TYPES[type(value)]
        if kind == "number" and "number" not in types and value.is_integer():
            kind, source = "integer", str(int(value))
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return source.encode().decode()
    return json.dumps(text, ensure_ascii=False)


def _alternatives(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any] | None]:
    """Yield each plain alternative, and None for each step towards one."""
    pending = [schema]
    while pending:
        each = resolved(given := pending.pop(), root)
        union = next((key for key in ("anyOf", "oneOf") if isinstance(each.get(key), list)), None)
        if each is not given and each:
            pending.append(each)
        elif union:
            shared = {key: value for key, value in each.items() if key != union}
            parts = [part for part in each[union][:_MAX_SCHEMAS] if isinstance(part, Mapping)]
            pending += [{**shared, **part} for part in reversed(parts)]
            del pending[:-_MAX_SCHEMAS]
        else:
            yield each
            continue
        yield None
