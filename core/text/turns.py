"""Rearranging a chat's turns for a template that cannot take them as they are.

Clients send system messages in the middle, two user messages in a row and several calls at once.
Some templates raise an error for these, and some leave a message's text out without a word.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def rearrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield other arrangements of the same chat, those with the fewest changes first."""
    changes = (_one_call_each, _one_system_message, _system_as_user, merged_neighbours)
    seen = [messages]
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            changed = messages
            for change in chosen:
                changed = change(changed)
            if changed not in seen:
                seen.append(changed)
                yield changed


def text_of(message: Message) -> str:
    """The content as one string. Data, such as a tool may return, becomes JSON."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(map(is_text_part, content)):
        return "".join(part["text"] for part in content)
    return json.dumps(content, ensure_ascii=False)


def is_text_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()}:
            return True
    return False


def merged_neighbours(messages: list[Message]) -> list[Message]:
    """Make one turn of each run with the same role. Calls and their results stay apart."""
    merged: list[Message] = []
    for role, turns in itertools.groupby(messages, key=lambda message: message["role"]):
        run = list(turns)
        is_apart = role == "tool" or any(message.get("tool_calls") for message in run[:-1])
        merged += run if is_apart or len(run) == 1 else [_merged(run)]
    return merged


def _merged(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    turns: list[Message] = []
    pending: list[Message] = []  # The calls that have not been given their turn yet.

    def turn_for(call: Any) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    for message in messages:
        if message["role"] != "tool":
            turns += map(turn_for, pending)
            pending = []
        elif pending:
            ids = [call.get("id") for call in pending]
            answered = message.get("tool_call_id")
            turns.append(turn_for(pending.pop(ids.index(answered) if answered in ids else 0)))
        if calls := message.get("tool_calls"):
            pending = list(calls)
            if text := text_of(message):
                turns.append({"role": "assistant", "content": text})
        else:
            turns.append(message)
    return [*turns, *map(turn_for, pending)]


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_merged(system), *others] if system else messages


def _system_as_user(messages: list[Message]) -> list[Message]:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
