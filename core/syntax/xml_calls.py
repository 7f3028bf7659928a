"""Qwen3.5's calls, in which each argument is bare text between tags, typed by the tool's schema."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from core.syntax.base import ToolSyntax
from core.syntax.json_calls import CLOSE, OPEN
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool
from core.syntax.values import Branch, as_json, branches_of, resolved, types_of

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_DEFINITIONS = ("$defs", "definitions")


def _read_call(reply: Reply) -> Reading[None]:
    is_tagged = yield from reply.take(OPEN)  # Qwen3-Coder often leaves it out.
    name = yield from _read_name(reply, _FUNCTION)
    if not name or not (is_tagged or name in reply.tools):
        return
    reply.begin_call(name)
    schema, separator = reply.tools.get(name, Tool(name, {})).parameters, "{"
    while key := (yield from _read_name(reply, _PARAMETER)):
        reply.add_arguments(f"{separator}{_quoted(key)}: ")
        separator = ", "
        if not (yield from _read_argument(reply, types_of(_branches(schema, key)))):
            return
    if (yield from reply.take(_END_FUNCTION)) or (yield from reply.take(CLOSE)):
        reply.add_arguments("{}" if separator == "{" else "}")
        reply.end_call()
        if not (yield from reply.take(CLOSE)):
            yield from reply.take_if_last(CLOSE)
    else:
        yield from reply.until(CLOSE, write=lambda _: None)


def _read_name(reply: Reply, tag: str) -> Reading[str]:
    """Read a tag such as `<function=NAME>`. Without one, return "" and stay."""
    start, parts = reply.position, list[str]()
    if (yield from reply.take(tag)) and (
        (yield from reply.until(">", "\n", write=parts.append)) == ">"
    ):
        return "".join(parts).strip()
    reply.position = start
    return ""


def _read_argument(reply: Reply, types: set[str]) -> Reading[bool]:
    """A string is streamed. Other values need all their text before they can be typed."""
    if types == {"string"}:
        reply.add_arguments('"')
        if is_whole := (yield from _read_value(reply, lambda t: reply.add_arguments(_escaped(t)))):
            reply.add_arguments('"')
        return is_whole
    parts: list[str] = []
    if is_whole := (yield from _read_value(reply, parts.append)):
        reply.add_arguments(as_json("".join(parts), types))
    return is_whole


def _read_value(reply: Reply, write: Callable[[str], object]) -> Reading[bool]:
    """Write a value without the one newline at each end, and return whether it has ended.

    Nothing is escaped in this syntax. So a closing tag counts only where the call goes on after it.
    """
    reply.position += (yield from reply.peek()) == "\n"
    ends = (f"\n{_END_PARAMETER}", _END_PARAMETER, f"\n{_END_FUNCTION}")
    while marker := (yield from reply.until(*ends, write=write)):
        after = reply.position
        if _END_FUNCTION in marker:  # The model has forgotten to close the parameter.
            if (yield from reply.take(CLOSE)):
                reply.position = after - len(marker)
                return True
        else:
            for tag in (_PARAMETER, _END_FUNCTION, CLOSE):
                if (yield from reply.take(tag)) or (yield from reply.take_if_last(tag)):
                    reply.position = after
                    return True
        write(marker)
    return False


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = resolved(schema, schema).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _branches(schema: Mapping[str, Any], key: str) -> list[Branch]:
    return branches_of(_properties(schema).get(key, schema.get("additionalProperties")), schema)


def _call_rule(tool: Tool, rules: Rules) -> str:
    required = resolved(tool.parameters, tool.parameters).get("required") or []
    parameters = []
    for key in dict.fromkeys([*_properties(tool.parameters), *map(str, required)]):
        values = [_value_rule(each, tool, rules) for each in _branches(tool.parameters, key)]
        head = rules.text(f"{_PARAMETER}{key}>\n")
        parameters.append(f"({head} ({' | '.join(values)})){'' if key in required else '?'}")
    head, tail = rules.text(f"\n{_FUNCTION}{tool.name}>\n"), rules.text(f"{_END_FUNCTION}\n")
    return " ".join([rules.tag(OPEN), head, *parameters, tail, rules.tag(CLOSE)])


def _value_rule(branch: Branch, tool: Tool, rules: Rules) -> str:
    """A value with its closing tag. A string is one lexeme with it, or it would never end."""
    from llguidance import regex_to_lark

    schema, end = branch.schema, f"\n{_END_PARAMETER}\n"
    if branch.type != "string":
        shared = {key: value for key, value in tool.parameters.items() if key in _DEFINITIONS}
        return f"{rules.json({**shared, **schema}, is_strict=tool.is_strict)} {rules.text(end)}"
    if "const" in schema:
        return rules.text(schema["const"] + end)
    length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    regexes = [f"(?s:.{{{length}}})"]
    if "pattern" in schema:
        regexes.append(_anywhere(str(schema["pattern"])))
    allowed = " & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes)
    closing = r"/(?s:.*<\/(parameter|tool_call)>.*)/"
    return rules.terminal(f"({allowed} & ~{closing}) {rules.text(end)}")


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    anything = "(?s:.*)"
    before = "" if pattern.startswith("^") else anything
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        return f"{before}(?:{pattern.removeprefix('^')[:-1]})"
    return f"{before}(?:{pattern.removeprefix('^')}){anything}"


QWEN_XML = ToolSyntax(
    name="qwen3_coder",
    openers=(OPEN, _FUNCTION),
    read_call=_read_call,
    write_rule=_call_rule,
    tags=(OPEN, CLOSE),
)
