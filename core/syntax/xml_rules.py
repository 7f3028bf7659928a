"""The grammar of an argument list in Qwen3.5's syntax, where a string has no quotes or escapes."""

import json
from typing import Any

from core.syntax.bare_values import require_enforceable, string_regex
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

_ROOT = "tool"
"""A value's schema has the whole tool's under this name, for references to point into."""


def arguments_rule(tool: Tool, rules: Rules) -> str:
    forms = alternatives(tool.parameters, tool.parameters)
    return f"({' | '.join(_form_rule(form, tool, rules) for form in forms)})"


def _form_rule(form: Schema, tool: Tool, rules: Rules) -> str:
    require_enforceable(form, "object", tool)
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
    require_enforceable(schema, "string", tool)
    if (values := constants_of(schema)) is not None:
        allowed = " | ".join(rules.text(value) for value in values if isinstance(value, str))
        return rules.terminal(f"({allowed}) {rules.text(_END)}")
    closing = r"/(?s:.*<(\/parameter>|parameter=|\/tool_call>).*)/"
    return rules.terminal(f"({string_regex(schema)} & ~{closing}) {rules.text(_END)}")


def _relocated(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_relocated, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _relocated(each) for key, each in value.items()}
    if isinstance(pointer := value.get("$ref"), str) and pointer.startswith("#"):
        moved["$ref"] = f"#/$defs/{_ROOT}{pointer[1:]}"
    return moved
