"""The forms in which chat templates read the reasoning of an earlier reply."""

import functools

from core.text.turns import Message, text_of

_KEYS = ("reasoning_content", "reasoning", "thinking")


def reasoning_of(message: Message) -> str:
    texts = (message.get(key) for key in _KEYS if message["role"] == "assistant")
    return next((text for text in texts if text and isinstance(text, str)), "")


def as_analysis(message: Message) -> Message:
    """A harmony template shows the text before a call as its reasoning, and refuses to get both.

    It also takes the mere presence of a key for a call, or for reasoning.
    """
    if message["role"] != "assistant":
        return message
    thinking, turn = reasoning_of(message), _without(message, *_KEYS, "tool_calls")
    if calls := message.get("tool_calls"):
        thinking = "\n\n".join(filter(None, [thinking, text_of(message)]))
        turn |= {"content": "", "tool_calls": calls}
    return turn | {"thinking": thinking} if thinking else turn


def _under(key: str, message: Message) -> Message:
    return message | {key: text} if (text := reasoning_of(message)) else message


def _as_part(message: Message) -> Message:
    if not (text := reasoning_of(message)):
        return message
    parts = message.get("content")
    if not isinstance(parts, list):
        parts = [{"type": "text", "text": text_of(message)}] if parts else []
    return _without(message, *_KEYS) | {"content": [{"type": "thinking", "thinking": text}, *parts]}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


FORMS = (functools.partial(_under, "thinking"), functools.partial(_under, "reasoning"), _as_part)
"""Each rewrites a message, for a template that does not know `reasoning_content`."""
