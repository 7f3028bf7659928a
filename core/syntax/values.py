"""What a JSON schema says of an object's values, for syntaxes in which they are bare text."""

import ast
import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from core.syntax.tools import parse_json

Schema = Mapping[str, Any]

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_STEPS = 256
"""References can make a small schema endless."""


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Split a schema's unions, follow its references and merge each `allOf`, at its top only."""
    steps = islice(_steps(schema if isinstance(schema, Mapping) else {}, root), _MAX_STEPS)
    return [each for each in steps if each is not None] or [{}]


def properties_of(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), Mapping) else {}


def required_of(schema: Schema) -> list[str]:
    return list(map(str, found)) if isinstance(found := schema.get("required"), list) else []


def constants_of(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Schema) -> set[str]:
    """The types of one alternative. If it names none, it has them all."""
    if (values := constants_of(schema)) is not None:
        return {_TYPES.get(type(value), "array") for value in values}
    named = found if isinstance(found := schema.get("type"), list) else [found]
    return {kind for kind in _TYPES.values() if kind in named} or set(_TYPES.values())


def argument_types(parameters: Schema, key: str) -> set[str]:
    forms = alternatives(parameters, parameters)
    declared = [properties_of(form)[key] for form in forms if key in properties_of(form)]
    schemas = declared or [form.get("additionalProperties") for form in forms]
    return {t for s in schemas for each in alternatives(s, parameters) for t in types_of(each)}


def as_json(text: str, types: set[str]) -> str:
    """Return the JSON for a bare value. Text that has none of the other types stays a string."""
    source = text.strip()
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        try:
            value = parse_json(source)
        except ValueError:  # Templates print some values as Python does, so models do too.
            if not (source in ("True", "False", "None") or source.startswith(("[", "{"))):
                raise
            value = parse_json(source := json.dumps(ast.literal_eval(source), ensure_ascii=False))
        kind = _TYPES[type(value)]
        if kind == "number" and not {"number", "string"} & types and value.is_integer():
            kind, source = "integer", str(int(value))
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return source.encode().decode()
    return json.dumps(text, ensure_ascii=False)


def _steps(schema: Schema, root: Schema) -> Iterator[Schema | None]:
    """Yield each plain alternative, and None for each step towards one."""
    pending: list[tuple[Schema, tuple[Any, ...]]] = [({}, (schema,))]
    while pending:
        merged, parts = pending.pop()
        if not parts:
            yield merged
            continue
        yield None
        plain, others = dict(parts[0]) if isinstance(parts[0], Mapping) else {}, parts[1:]
        if isinstance(pointer := plain.pop("$ref", None), str):
            others += (_target(pointer, root),)
        others += tuple(_listed(plain.pop("allOf", None)))
        union = _listed(plain.pop("anyOf" if "anyOf" in plain else "oneOf", None))
        merged = _merged(merged, plain)
        pending += [(merged, (*others, part)) for part in reversed(union)] or [(merged, others)]


def _listed(value: object) -> list[Any]:
    return value[:_MAX_STEPS] if isinstance(value, list) else []


def _target(pointer: str, root: Schema) -> object:
    target: Any = root if pointer.startswith("#") else None
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _merged(first: Schema, second: Schema) -> Schema:
    merged, ours, theirs = {**first, **second}, properties_of(first), properties_of(second)
    if ours and theirs:
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs.keys()}
        merged["properties"] = {**ours, **theirs, **both}
    if required_of(first):
        merged["required"] = required_of(first) + required_of(second)
    return merged
