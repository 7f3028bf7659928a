"""The grammar of an argument list in Qwen3.5's syntax, where a string has no quotes or escapes."""

import json
from typing import Any

from core.errors import ArchfitError
from core.syntax.rules import Rules
from core.syntax.tools import Tool
from core.syntax.values import (
    Schema,
    alternatives,
    constants_of,
    properties_of,
    required_of,
    types_of,
)

PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_END = f"\n{END_PARAMETER}\n"

_OUT_OF_REACH = {"not", "if", "oneOf"}
_UNENFORCED = {
    "object": _OUT_OF_REACH
    | {"const", "dependentRequired", "dependentSchemas", "enum", "maxProperties"}
    | {"minProperties", "patternProperties", "propertyNames", "unevaluatedProperties"},
    "string": _OUT_OF_REACH | {"format"},
}
_ROOT = "tool"
"""A value's schema has the whole tool's under this name, for references to point into."""


def arguments_rule(tool: Tool, rules: Rules) -> str:
    forms = alternatives(tool.parameters, tool.parameters)
    return f"({' | '.join(_form_rule(form, tool, rules) for form in forms)})"


def _form_rule(form: Schema, tool: Tool, rules: Rules) -> str:
    _require_enforceable(form, "object", tool)
    properties, required = properties_of(form), required_of(form)
    others = form.get("additionalProperties", "properties" not in form)
    if others and not (properties or required):
        head = rules.terminal(rf'{rules.text(PARAMETER)} /[^<>\s]+/ ">\n"')
        return f"({head} {_value_rule(others, tool, rules)})*"
    parameters = []
    for key in dict.fromkeys([*properties, *required]):
        head = rules.text(f"{PARAMETER}{key}>\n")
        value = _value_rule(properties.get(key, others), tool, rules)
        parameters.append(f"({head} {value}){'' if key in required else '?'}")
    return " ".join(parameters) or '""'


def _value_rule(schema: object, tool: Tool, rules: Rules) -> str:
    """A value with its closing tag."""
    branches = alternatives(schema, tool.parameters)
    strings = [_string_rule(each, tool, rules) for each in branches if "string" in types_of(each)]
    others = [
        {**each, "type": sorted(types)}
        for each in branches
        if (types := types_of(each) - {"string"})
    ]
    if not others:
        return f"({' | '.join(strings)})"
    value = _relocated({"anyOf": others} if strings else {"allOf": [schema]})
    if '"$ref"' in json.dumps(value):
        root = {key: each for key, each in tool.parameters.items() if key not in ("$id", "$schema")}
        value["$defs"] = {_ROOT: _relocated(root)}
    data = f"{rules.json(value, is_strict=tool.is_strict)} {rules.text(_END)}"
    return f"({' | '.join([*strings, data])})"


def _string_rule(schema: Schema, tool: Tool, rules: Rules) -> str:
    """It is one lexeme with its closing tag, which it would otherwise swallow."""
    from llguidance import regex_to_lark

    _require_enforceable(schema, "string", tool)
    if (values := constants_of(schema)) is not None:
        allowed = " | ".join(rules.text(value) for value in values if isinstance(value, str))
        return rules.terminal(f"({allowed}) {rules.text(_END)}")
    regexes = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    if "pattern" in schema:
        regexes.append(_anywhere(str(schema["pattern"])))
    allowed = " & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes)
    closing = r"/(?s:.*<(\/parameter>|parameter=|\/tool_call>).*)/"
    return rules.terminal(f"({allowed} & ~{closing}) {rules.text(_END)}")


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    anything = "(?s:.*)"
    before = "" if pattern.startswith("^") else anything
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        return f"{before}(?:{pattern.removeprefix('^')[:-1]})"
    return f"{before}(?:{pattern.removeprefix('^')}){anything}"


def _relocated(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_relocated, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _relocated(each) for key, each in value.items()}
    if isinstance(pointer := value.get("$ref"), str) and pointer.startswith("#"):
        moved["$ref"] = f"#/$defs/{_ROOT}{pointer[1:]}"
    return moved


def _require_enforceable(schema: Schema, kind: str, tool: Tool) -> None:
    if tool.is_strict and (keywords := _UNENFORCED[kind] & schema.keys()):
        raise ArchfitError(
            f"the tool {tool.name!r} is strict, and in this model's syntax a grammar cannot "
            f"enforce {min(keywords)} on its {'arguments' if kind == 'object' else 'strings'}"
        )
