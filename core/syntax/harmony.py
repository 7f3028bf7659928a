"""gpt-oss's replies: a series of messages, each with a header that says what it is.

    <|channel|>analysis<|message|>Ask the tool.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}

The model names a recipient after the channel, and the chat template does so before it.
"""

from collections.abc import Callable
from typing import NamedTuple

from core.errors import ArchfitError
from core.syntax.base import ToolSyntax
from core.syntax.json_calls import read_json
from core.syntax.markup import CHANNEL, CONSTRAIN, END, HARMONY_CHANNELS, MESSAGE, START, Thought
from core.syntax.reply import Reading, Reply
from core.syntax.rules import Rules
from core.syntax.tools import Tool

_TO, _NAMESPACE = "to=", "functions."
_BODY_ENDS = (END, START, CHANNEL)  # The model may go on to a header without ending its message.


class _Header(NamedTuple):
    channel: str = ""
    recipient: str = ""


def read_messages(
    reply: Reply, thought: Thought, read_answer: Callable[..., Reading[str | None]]
) -> Reading[None]:
    """Read a whole reply. `read_answer` takes markers, and reads content up to one of them."""
    if thought is Thought.OPTIONAL:
        header = yield from _read_header(reply)
    else:
        header = _Header("analysis" if thought is Thought.BEGUN else "final")
    while True:
        if header.recipient and reply.tools:
            marker = yield from _read_arguments(reply, header.recipient)
        elif header.recipient or header.channel == "analysis":  # Neither is meant for the user.
            yield from reply.skip_blank()
            marker = yield from reply.prose_until(*_BODY_ENDS, write=reply.think)
        else:
            marker = yield from read_answer(*_BODY_ENDS)
        if marker is None:
            return
        if marker != END:
            reply.position -= len(marker)
        reply.end_reasoning()
        reply.end_content()
        header = yield from _read_header(reply)


def _read_header(reply: Reply) -> Reading[_Header]:
    """Read the fields in any order. Text that can be none of them begins the body."""
    channel = recipient = ""
    start = reply.position
    if (yield from reply.take(START)):
        yield from _read_word(reply)
    while not (yield from reply.take(MESSAGE)):
        if (yield from reply.take(CHANNEL)):
            named = yield from _read_word(reply)
            channel = channel or named
        elif (yield from reply.take(_TO)):
            recipient = yield from _read_word(reply)
        elif (yield from reply.take(CONSTRAIN)):
            yield from _read_word(reply)
        elif reply.position == start or not (yield from _skip_content_type(reply)):
            if not (yield from reply.peek()):  # The recipient's name may have been cut off.
                recipient = ""
            break
    return _Header(channel, "" if recipient == "assistant" else recipient)


def _read_word(reply: Reply) -> Reading[str]:
    parts: list[str] = []
    yield from reply.skip_blank()
    marker = yield from reply.until(" ", "\n", *HARMONY_CHANNELS.tags, write=parts.append)
    reply.position -= len(marker or "")
    return "".join(parts)


def _skip_content_type(reply: Reply) -> Reading[bool]:
    """Pass a word such as `json`, if the header goes on after it or the reply ends there."""
    start = reply.position
    word, end = (yield from _read_word(reply)), reply.position
    if not (yield from reply.peek()):
        return bool(word)
    for field in (MESSAGE, CHANNEL, CONSTRAIN, _TO):
        if word and (yield from reply.take(field)):
            reply.position = end
            return True
    reply.position = start
    return False


def _read_arguments(reply: Reply, recipient: str) -> Reading[str | None]:
    """Read a call's body, and return the marker that ends it.

    A recipient that is no function, such as `python`, is a call too, which the client can refuse.
    """
    reply.begin_call(recipient.removeprefix(_NAMESPACE))
    yield from reply.skip_blank()
    if (yield from reply.peek()) != "{":
        return (yield from reply.prose_until(*_BODY_ENDS, write=reply.add_arguments))
    yield from read_json(reply, reply.add_arguments)
    reply.end_call()
    return (yield from reply.until(*_BODY_ENDS, write=lambda _: None))


def _read_call(reply: Reply) -> Reading[None]:
    if recipient := (yield from _read_header(reply)).recipient:
        reply.position -= len((yield from _read_arguments(reply, recipient)) or "")


def _call_rule(tool: Tool, rules: Rules) -> str:
    if tool.name.split() != [tool.name]:
        raise ArchfitError(f"this model cannot call {tool.name!r}, whose name has whitespace")
    recipient = rules.text(f" {_TO}{_NAMESPACE}{tool.name}")
    channel = f'{rules.tag(CHANNEL)} "commentary"'
    address = f"({channel} {recipient} | {recipient} {channel})"
    content_type = f'(" " {rules.tag(CONSTRAIN)}? "json")?'
    arguments = rules.json(tool.parameters, is_strict=tool.is_strict)
    return f"{address} {content_type} {rules.tag(MESSAGE)} {arguments}"


def _one_call(call: str, rules: Rules, allows_several: bool) -> str:
    """A call ends the reply."""
    return call


HARMONY = ToolSyntax(
    name="harmony",
    openers=(START,),
    read_call=_read_call,
    write_rule=_call_rule,
    write_calls=_one_call,
    tags=HARMONY_CHANNELS.tags,
)
