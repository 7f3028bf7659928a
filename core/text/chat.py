"""Rendering a conversation with the checkpoint's chat template, which may do anything."""

import contextlib
import faulthandler
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from core.errors import ArchfitError

Message = dict[str, Any]

_MAX_RENDER_BYTES = 2 * 2**30
_VARIABLES = ("add_generation_prompt", "documents")
"""The keywords of `apply_chat_template` that only go on to the template."""


class Conversation(NamedTuple):
    """A chat's messages, tools and template variables, as plain JSON data."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any, seconds: float) -> None:
        """A rendering that takes longer than `seconds` ends the process."""
        self._apply, self._seconds = tokenizer.apply_chat_template, seconds

    def render(self, conversation: Conversation) -> str:
        """Render the chat, up to where the assistant's reply begins."""
        messages, tools, variables = conversation
        reserved = {"messages", *inspect.signature(self._apply).parameters} - {*_VARIABLES}
        if taken := reserved & variables.keys():
            raise ArchfitError(f"template_args cannot set {min(taken)}")
        keywords = {"add_generation_prompt": True} | variables
        with _bounded(self._seconds):
            return str(self._apply(messages, tools=tools, tokenize=False, **keywords))

    def plain_turns(self) -> str:
        """Render a minimal chat to show its turn markers. Return "" if the template refuses."""
        messages = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        return self._attempt(Conversation(messages, None, {"add_generation_prompt": False})) or ""

    def adapt(self, conversation: Conversation) -> Conversation:
        """Rewrite the contents that this template cannot read, and no others.

        Given text parts or no content, a template that knows only strings may fail, print Python's
        notation, or drop the text without a word.
        """
        if any(map(_has_parts, conversation.messages)) and not self._reads_parts(conversation):
            conversation = conversation._replace(messages=list(map(_joined, conversation.messages)))
        if any(map(_is_empty, conversation.messages)):
            filled = _with_content(conversation, _is_empty, "")
            as_given, as_filled = self._attempt(conversation), self._attempt(filled)
            if as_given is None or (as_filled and as_given.count("None") > as_filled.count("None")):
                return filled
        return conversation

    def _reads_parts(self, conversation: Conversation) -> bool:
        """Whether the template prints a part's text wherever it would a string, and no keys."""
        filled = _with_content(conversation, _is_empty, "")
        as_string, as_part = (
            self._attempt(_with_content(filled, _has_parts, content))
            for content in ("word", [{"type": "text", "text": "word"}])
        )
        if as_string is None or as_part is None:
            return as_string is None
        shows_all = as_part.count("word") >= as_string.count("word")
        return shows_all and as_part.count("type") <= as_string.count("type")

    def _attempt(self, conversation: Conversation) -> str | None:
        try:
            return self.render(conversation)
        except Exception:
            return None


def _with_content(
    chat: Conversation, which: Callable[[Message], bool], content: Any
) -> Conversation:
    messages = [m | {"content": content} if which(m) else m for m in chat.messages]
    return chat._replace(messages=messages)


def _is_empty(message: Message) -> bool:
    return message.get("content") is None


def _has_parts(message: Message) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and bool(parts) and all(map(_is_text_part, parts))


def _joined(message: Message) -> Message:
    if not _has_parts(message):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _is_text_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()}:
            return True
    return False


@contextlib.contextmanager
def _bounded(seconds: float) -> Iterator[None]:
    """Limit a rendering's time and memory.

    faulthandler's watchdog needs no GIL, so it also ends a loop inside a C function.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux":
            import resource

            import psutil

            before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
            if soft == resource.RLIM_INFINITY:
                most = psutil.Process().memory_info().vms + _MAX_RENDER_BYTES
                resource.setrlimit(resource.RLIMIT_AS, (most, hard))
                undo.callback(resource.setrlimit, resource.RLIMIT_AS, before)
        faulthandler.dump_traceback_later(seconds, exit=True)
        undo.callback(faulthandler.cancel_dump_traceback_later)
        yield
