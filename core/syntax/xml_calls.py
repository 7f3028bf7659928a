"""Qwen3.5's calls, in which each argument is bare text between tags, typed by the tool's schema."""

import json
from collections.abc import Callable

from core.syntax.base import ToolSyntax
from core.syntax.json_calls import CLOSE, OPEN
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool
from core.syntax.values import argument_types, as_json, properties_of
from core.syntax.xml_rules import END_PARAMETER, PARAMETER, arguments_rule

_FUNCTION, _END_FUNCTION = "<function=", "</function>"


def _read_call(reply: Reply) -> Reading[None]:
    is_tagged = yield from reply.take(OPEN)  # Qwen3-Coder often leaves it out.
    name = yield from _read_name(reply, _FUNCTION)
    if not name or not (is_tagged or name in reply.tools):
        return
    reply.begin_call(name)
    schema, separator = reply.tools.get(name, Tool(name, {})).parameters, "{"
    unseen = set(properties_of(schema))
    while key := (yield from _read_name(reply, PARAMETER)):
        reply.add_arguments(f"{separator}{_quoted(key)}: ")
        separator = ", "
        unseen.discard(key)
        if not (yield from _read_argument(reply, argument_types(schema, key), unseen)):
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


def _read_argument(reply: Reply, types: set[str], unseen: set[str]) -> Reading[bool]:
    """A string is streamed. Other values need all their text before they can be typed."""
    if types == {"string"}:
        reply.add_arguments('"')
        is_whole = yield from _read_value(reply, lambda t: reply.add_arguments(_escaped(t)), unseen)
        reply.add_arguments('"' * is_whole)
        return is_whole
    parts: list[str] = []
    if is_whole := (yield from _read_value(reply, parts.append, unseen)):
        reply.add_arguments(as_json("".join(parts), types))
    return is_whole


def _read_value(reply: Reply, write: Callable[[str], object], unseen: set[str]) -> Reading[bool]:
    """Write a value without the one newline at each end, and return whether it has ended.

    Nothing is escaped in this syntax, so a closing tag counts only where the call goes on after it.
    Models also forget that tag, and go on with the call's end or with an `unseen` parameter.
    """
    reply.position += (yield from reply.peek()) == "\n"
    ends = (f"\n{END_PARAMETER}", END_PARAMETER, f"\n{_END_FUNCTION}", f"\n{PARAMETER}")
    while marker := (yield from reply.until(*ends, write=write)):
        after = reply.position
        if END_PARAMETER in marker:
            for tag in (PARAMETER, _END_FUNCTION, CLOSE):
                if (yield from reply.take(tag)) or (yield from reply.take_if_last(tag)):
                    reply.position = after
                    return True
        else:
            start = reply.position = after - len(marker)
            is_next = (yield from _read_name(reply, PARAMETER)) in unseen - {""}
            if is_next or (
                reply.position == start and (yield from reply.take(_END_FUNCTION, CLOSE))
            ):
                reply.position = start
                return True
        reply.position = after
        write(marker)
    return False


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]


def _call_rule(tool: Tool, rules: Rules) -> str:
    head, tail = rules.text(f"\n{_FUNCTION}{tool.name}>\n"), rules.text(f"{_END_FUNCTION}\n")
    return " ".join([rules.tag(OPEN), head, arguments_rule(tool, rules), tail, rules.tag(CLOSE)])


QWEN_XML = ToolSyntax(
    name="qwen3_coder",
    openers=(OPEN, _FUNCTION),
    read_call=_read_call,
    write_rule=_call_rule,
    tags=(OPEN, CLOSE),
)
