"""Chat messages, tools and template arguments as users give them, checked and made plain data."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from core.errors import ArchfitError, summarize
from core.text.chat import Conversation
from core.text.turns import Message

Tools = Iterable[Any]
"""JSON schemas, or functions with type hints and a docstring."""

_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?")


def is_message(item: object) -> bool:
    return isinstance(item, Mapping) or hasattr(item, "model_dump")


def as_json(messages: list[Any], tools: list[Any] | None, template_args: object) -> str:
    """Serialize a chat, so that its size can be checked before anything slow is done with it."""
    if not isinstance(template_args, Mapping | None):
        raise ArchfitError(f"template_args must be a mapping, not {reprlib.repr(template_args)}")
    parts = [messages, tools, template_args or {}]
    try:
        return json.dumps(parts, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArchfitError(f"the conversation is no JSON data: {summarize(error)}") from error


def from_json(text: str) -> Conversation:
    conversation = Conversation(*json.loads(text))
    for message in conversation.messages:
        _check(message)
    return conversation


def schemas(tools: Tools | None) -> list[Any] | None:
    if tools is None:
        return None
    if isinstance(tools, Iterable) and not isinstance(tools, str | Mapping):
        found = [_schema_of(tool) if callable(tool) else tool for tool in tools]
        if all(isinstance(schema, Mapping) for schema in found):
            return found
    raise ArchfitError(f"tools must be a list of schemas or functions, not {reprlib.repr(tools)}")


def _schema_of(function: Any) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise ArchfitError(f"{function!r} cannot be a tool: {summarize(error)}") from error


def _plain(value: Any) -> Any:
    """Convert a value that JSON has no type for. A template would print most as `str` does."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # such as the messages and tool calls of OpenAI's client
        return value.model_dump(exclude_none=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(call.get("id"), str | int | None)


def _check(message: Message) -> None:
    is_whole = isinstance(message, dict) and "role" in message
    if not is_whole or not ("content" in message or message.get("tool_calls")):
        raise ArchfitError("every chat message needs a role and a content, or tool_calls")
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise ArchfitError(f"tool_calls must be a list of calls, not {reprlib.repr(calls)}")
    if not isinstance(message.get("tool_call_id"), str | int | None):
        raise ArchfitError("a message's tool_call_id must be a string")
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        match part:
            case {"type": str(kind)} if _MEDIA.fullmatch(kind) and (
                # In a tool's result, anything else is data.
                message["role"] != "tool" or {kind, "source"} & part.keys()
            ):
                raise ArchfitError(f"a message has a part of the type {kind!r}; only text is read")
