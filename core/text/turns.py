"""Rearranging a chat's turns for a template that cannot take them as they are.

Clients send system messages in the middle, two user messages in a row and several calls at once.
Some templates raise an error for these, and some leave a message's text out without a word.
"""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def rearrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield other arrangements of the same chat, those with the fewest changes first."""
    changes = (
        *(_stray_results_as_user, _one_system_message, _system_as_user, _without_empty_replies),
        *(merged_neighbours, _text_before_calls, _one_call_each, _user_within_results),
    )
    seen = [messages]
    queue = deque([(messages, 0)])  # Each arrangement has the first change that may still follow.
    while queue:
        arrangement, first = queue.popleft()
        for index in range(first, len(changes)):
            if (changed := changes[index](arrangement)) != arrangement:
                queue.append((changed, index + 1))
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


def result_as_user(result: Message, name: object = None) -> Message:
    """A tool's result as plain text. `name` is the tool's, unless the result has its own."""
    name = result.get("name") or name or "the tool"
    return {"role": "user", "content": f"The result of {name}:\n{text_of(result)}"}


def merged_neighbours(messages: list[Message]) -> list[Message]:
    """Make one turn of each run with the same role. Calls and their results stay apart."""
    merged: list[Message] = []
    for role, turns in itertools.groupby(messages, key=lambda message: message["role"]):
        run = list(turns)
        is_apart = role == "tool" or any(message.get("tool_calls") for message in run[:-1])
        merged += run if is_apart or len(run) == 1 else [_merged(run)]
    return merged


def with_results_after_calls(messages: list[Message]) -> list[Message]:
    """Make one turn of the assistant's turns from a call up to the results.

    Some clients split a reply, and some templates look for a result's call in the last turn only.
    """
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            run = itertools.takewhile(lambda turn: turn["role"] == "assistant", reversed(turns))
            reply = list(itertools.dropwhile(lambda t: not t.get("tool_calls"), list(run)[::-1]))
            if len(reply) > 1:
                calls = [call for turn in reply for call in turn.get("tool_calls") or ()]
                turns[-len(reply) :] = [reply[0] | _merged(reply) | {"tool_calls": calls}]
        turns.append(message)
    return turns


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Give each call, and its result, an id of nine letters and digits unless it has one.

    An id depends only on the calls before it, so the chat's next prompt repeats it.
    """
    renamed, numbers = [], itertools.count(1)
    pending: list[tuple[Any, str]] = []  # The old and the new ids of the calls without a result.

    def short(given: object) -> str:
        is_short = isinstance(given, str) and _SHORT_ID.fullmatch(given)
        return str(given) if is_short else f"call{next(numbers):05}"

    for message in messages:
        if calls := message.get("tool_calls"):
            pending = [(call.get("id"), short(call.get("id"))) for call in calls]
            calls = [call | {"id": new} for call, (_, new) in zip(calls, pending, strict=True)]
            renamed.append(message | {"tool_calls": calls})
        elif message["role"] == "tool":
            given, ids = message.get("tool_call_id"), [old for old, _ in pending]
            new = pending.pop(_place_of(given, ids))[1] if pending else short(given)
            renamed.append(message | {"tool_call_id": new})
        else:
            renamed.append(message)
    return renamed


def _place_of(answered: object, ids: list[Any]) -> int:
    """A result that names none of the calls answers the first."""
    return ids.index(answered) if answered in ids else 0


def _merged(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}


def _text_before_calls(messages: list[Message]) -> list[Message]:
    """Give the text that leads up to calls a turn of its own, with the reasoning."""
    turns = []
    for message in messages:
        if (calls := message.get("tool_calls")) and text_of(message):
            said = {key: value for key, value in message.items() if key != "tool_calls"}
            turns += [said, {"role": "assistant", "content": "", "tool_calls": calls}]
        else:
            turns.append(message)
    return turns


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result. The first keeps all else."""
    turns: list[Message] = []
    pending: list[Message] = []  # The calls that have not been given their turn yet.
    others: Message = {}

    def give_turn(call: Message) -> None:
        turns.append({"role": "assistant", "content": "", **others, "tool_calls": [call]})
        others.clear()

    for message in messages:
        if message["role"] != "tool":
            while pending:
                give_turn(pending.pop(0))
        elif pending:
            ids = [call.get("id") for call in pending]
            give_turn(pending.pop(_place_of(message.get("tool_call_id"), ids)))
        if calls := message.get("tool_calls"):
            pending = list(calls)
            others.update(message)
        else:
            turns.append(message)
    for call in pending:
        give_turn(call)
    return turns


def _user_within_results(messages: list[Message]) -> list[Message]:
    """Append what the user says straight after a tool's result to that result."""
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": _merged([turns[-1], message])["content"]}
        else:
            turns.append(message)
    return turns


def _stray_results_as_user(messages: list[Message]) -> list[Message]:
    """A client that trims its history may keep a result and drop the call."""
    if all(message["role"] != "user" for message in messages):  # A result is not a question.
        return messages
    turns: list[Message] = []
    for message in messages:
        has_call = turns and (turns[-1]["role"] == "tool" or turns[-1].get("tool_calls"))
        is_stray = message["role"] == "tool" and not has_call
        turns.append(result_as_user(message) if is_stray else message)
    return turns


def _without_empty_replies(messages: list[Message]) -> list[Message]:
    """A reply that was cut off in its thinking comes back with nothing in it.

    The last message stays, since it may be the one to continue.
    """
    past = messages[:-1]
    kept = [m for m in past if m["role"] != "assistant" or text_of(m) or m.get("tool_calls")]
    return kept + messages[-1:]


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_merged(system), *others] if system else messages


def _system_as_user(messages: list[Message]) -> list[Message]:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]
