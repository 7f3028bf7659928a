"""Gemma 4's calls. Their arguments are like JSON, with bare keys and a tag for the quotation mark.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

import json
import re

from core.syntax.base import ToolSyntax, back_to_back
from core.syntax.gemma_rules import QUOTE, arguments_rule
from core.syntax.json_calls import read_json
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool
from core.syntax.values import as_json, types_of

_OPEN, _CLOSE, _CALL = "<|tool_call>", "<tool_call|>", "call:"
_PUNCTUATION = {**{mark: mark for mark in "{[]}"}, ",": ", ", ":": ": "}
_ANY_TYPE = types_of({})
_SCALAR = re.compile(r"-?\d[\d.eE+-]*|true|false|null")


def _read_call(reply: Reply) -> Reading[None]:
    parts: list[str] = []
    if not (yield from reply.take(_OPEN, _CALL)):
        return
    marker = yield from reply.until("{", "\n", _OPEN, _CLOSE, write=parts.append)
    if marker != "{" or not (name := "".join(parts).strip()):
        return
    reply.begin_call(name)
    yield from _read_arguments(reply)
    reply.end_call()
    while (yield from reply.take("}")):  # Models miscount their braces.
        pass
    if not (yield from reply.take(_CLOSE)):
        yield from reply.take_if_last(_CLOSE)


def _read_arguments(reply: Reply) -> Reading[None]:
    """Translate to JSON, from after the first brace up to its match or the call's end."""
    write, brackets, previous = reply.add_arguments, ["{"], "{"
    write("{")
    while brackets and not (yield from reply.take(_CLOSE)):
        yield from reply.skip_blank()
        if not (mark := (yield from reply.peek())):
            return
        if mark in _PUNCTUATION:
            reply.position += 1
            write(_PUNCTUATION[mark])
            if mark in "{[":
                brackets.append(mark)
            elif mark in "]}":
                brackets.pop()
        elif (yield from reply.take(QUOTE)):
            write('"')
            if (yield from reply.until(QUOTE, write=lambda text: write(_quoted(text)[1:-1]))):
                write('"')
        elif mark == '"':  # Models also fall back into JSON.
            yield from read_json(reply, write)
        else:
            yield from _read_bare(reply, is_key=brackets[-1] == "{" and previous in "{,")
        previous = mark


def _read_bare(reply: Reply, is_key: bool) -> Reading[None]:
    """Read a key, a number or a word. One that the reply's end cuts off is left out."""
    parts: list[str] = []
    if marker := (yield from reply.until(*(":}" if is_key else ",]}"), _CLOSE, write=parts.append)):
        reply.position -= len(marker)
        if marker == ":":
            parts.append((yield from _read_rest_of_key(reply)))
        text = "".join(parts).strip()
        reply.add_arguments(_quoted(text) if is_key else as_json(text, _ANY_TYPE))


def _read_rest_of_key(reply: Reply) -> Reading[str]:
    """The template leaves even `test:unit` bare, so a key ends at the last colon before a value."""
    parts: list[str] = []
    start = reply.position
    marker = yield from reply.until(*',]}{["', QUOTE, _CLOSE, write=parts.append)
    rest, _, value = "".join(parts).rpartition(":")
    is_value = _SCALAR.fullmatch(value.strip()) if value.strip() else marker in (QUOTE, *'{["')
    rest = rest if is_value else ""
    reply.position = start + len(rest)
    return rest


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _call_rule(tool: Tool, rules: Rules) -> str:
    name, arguments = rules.text(_CALL + tool.name), arguments_rule(tool, rules)
    return f"{rules.tag(_OPEN)} {name} {arguments} {rules.tag(_CLOSE)}"


GEMMA4 = ToolSyntax(
    name="gemma4",
    openers=(_OPEN,),
    read_call=_read_call,
    write_rule=_call_rule,
    write_calls=back_to_back,
    tags=(_OPEN, _CLOSE, QUOTE),
    needs_ids=True,
)
