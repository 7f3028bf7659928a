"""Rendering a conversation with the checkpoint's chat template, which may do anything."""

import contextlib
import faulthandler
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from core.errors import ArchfitError
from core.syntax.markup import HARMONY_CHANNELS, markup_of
from core.text import past_reasoning
from core.text.effort import with_known_effort
from core.text.tool_schemas import plainer_tools
from core.text.turns import Message, is_text_part, rearrangements, text_of

_MAX_RENDER_BYTES = 2 * 2**30
_VARIABLES = ("add_generation_prompt", "continue_final_message", "documents")
"""The keywords of `apply_chat_template` that a caller may set."""

_MARK = "7301946285"
"""Digits come through every filter of a template unchanged."""


class Conversation(NamedTuple):
    """A chat's messages, tools and template variables, as plain JSON data."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any, seconds: float) -> None:
        """A rendering that takes longer than `seconds` ends the process."""
        self._apply, self._seconds = tokenizer.apply_chat_template, seconds
        self._source = str(tokenizer.chat_template)

    def render(self, conversation: Conversation) -> str:
        """Render the chat, up to where the assistant's reply begins."""
        messages, tools, variables = conversation
        reserved = {"messages", *inspect.signature(self._apply).parameters} - {*_VARIABLES}
        if taken := reserved & variables.keys():
            raise ArchfitError(f"template_args cannot set {min(taken)}")
        is_new_turn = not variables.get("continue_final_message")
        keywords = {"add_generation_prompt": is_new_turn} | variables
        with _bounded(self._seconds):
            return str(self._apply(messages, tools=tools, tokenize=False, **keywords))

    def plain_turns(self) -> str:
        """Render a minimal chat to show its turn markers. Return "" if the template refuses."""
        messages = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        return self.attempt(Conversation(messages, None, {"add_generation_prompt": False})) or ""

    def adapt(self, conversation: Conversation) -> Conversation:
        """Rewrite what this template cannot read, and nothing else."""
        variables = with_known_effort(conversation.template_args, self._source, self._greeting)
        conversation = conversation._replace(template_args=variables)
        if markup_of(self._source) is HARMONY_CHANNELS:
            conversation = _with_messages(conversation, past_reasoning.as_analysis)
        conversation = self._with_readable_contents(self._rearranged(conversation))
        return self._with_readable_reasoning(conversation)

    def attempt(self, conversation: Conversation) -> str | None:
        try:
            return self.render(conversation)
        except Exception:
            return None

    def _greeting(
        self, variables: dict[str, Any], tools: list[dict[str, Any]] | None = None
    ) -> str | None:
        """Attempt the shortest chat there is."""
        return self.attempt(Conversation([{"role": "user", "content": "."}], tools, variables))

    def _with_readable_tools(self, conversation: Conversation) -> Conversation:
        for tools in plainer_tools(conversation.tools or []):
            if self._greeting({}, tools) is not None:
                return conversation._replace(tools=tools)
        return conversation

    def _with_readable_reasoning(self, conversation: Conversation) -> Conversation:
        """Hand past reasoning back in the first form that the template shows, if there is one."""
        if "reasoning_content" in self._source:
            return conversation
        if not any(map(past_reasoning.reasoning_of, conversation.messages)):
            return conversation
        reply = {"role": "assistant", "content": ".", "reasoning_content": _MARK}
        probe = Conversation(
            [{"role": "user", "content": "."}, reply], None, {"add_generation_prompt": False}
        )
        for form in past_reasoning.FORMS:
            text = self.attempt(_with_messages(probe, form)) or ""
            if _MARK in text and not re.search(f"""thinking['"]: ['"]{_MARK}""", text):
                return _with_messages(conversation, form)
        return conversation

    def _rearranged(self, conversation: Conversation) -> Conversation:
        """Take the first arrangement of the turns of which the template loses the least."""
        least = self._losses(conversation)
        if least == math.inf and conversation.tools:
            conversation = self._with_readable_tools(conversation)
            least = self._losses(conversation)
        best = conversation
        for messages in rearrangements(conversation.messages) if least else ():
            if (losses := self._losses(other := conversation._replace(messages=messages))) < least:
                best, least = other, losses
            if not least:
                break
        return best

    def _losses(self, conversation: Conversation) -> float:
        """Count the roles of which the template leaves out a content. A refusal loses all.

        It also counts to leave out a call, or to put a text after its calls' results.
        """
        outline = [_outlined(message, index) for index, message in enumerate(conversation.messages)]
        if (text := self.attempt(conversation._replace(messages=outline))) is None:
            return math.inf
        places = {mark[0]: mark.start() for mark in re.finditer(rf"{_MARK}[\d_]+\.", text)}
        roles = {str(m["role"]) for m in outline if m["content"] and m["content"] not in places}
        calls = re.findall(rf"{_MARK}\d+_\d+\.", str([m.get("tool_calls") for m in outline]))
        is_late = any(
            places.get(asked["content"], 0) > places.get(answered["content"], math.inf)
            for asked, answered in itertools.pairwise(outline)
            if asked.get("tool_calls") and answered["role"] == "tool"
        )
        return len(roles) + any(call not in places for call in calls) + is_late

    def _with_readable_contents(self, conversation: Conversation) -> Conversation:
        """Given text parts or no content, a template that knows only strings may fail, print
        Python's notation, or drop the text without a word.
        """
        if any(map(_has_parts, conversation.messages)) and not self._reads_parts(conversation):
            conversation = _with_messages(conversation, _joined)
        if any(map(_is_empty, conversation.messages)):
            filled = _with_content(conversation, _is_empty, "")
            as_given, as_filled = self.attempt(conversation), self.attempt(filled)
            if as_given is None or (as_filled and as_given.count("None") > as_filled.count("None")):
                return filled
        return conversation

    def _reads_parts(self, conversation: Conversation) -> bool:
        """Whether the template prints a part's text wherever it would a string, and no keys."""
        filled = _with_content(conversation, _is_empty, "")
        as_string, as_part = (
            self.attempt(_with_content(filled, _has_parts, content))
            for content in ("word", [{"type": "text", "text": "word"}])
        )
        if as_string is None or as_part is None:
            return as_string is None
        shows_all = as_part.count("word") >= as_string.count("word")
        return shows_all and as_part.count("type") <= as_string.count("type")


def _outlined(message: Message, index: int) -> Message:
    """Put a mark for the content, and for the name of each call."""
    outline = message | {"content": f"{_MARK}{index}." if message.get("content") else ""}
    if calls := message.get("tool_calls"):
        outline["tool_calls"] = [
            _renamed(call, f"{_MARK}{index}_{place}.") for place, call in enumerate(calls)
        ]
    return outline


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    if isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"name": name}}
    return call | {"name": name}


def _with_messages(chat: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return chat._replace(messages=list(map(change, chat.messages)))


def _with_content(
    chat: Conversation, which: Callable[[Message], bool], content: Any
) -> Conversation:
    messages = [m | {"content": content} if which(m) else m for m in chat.messages]
    return chat._replace(messages=messages)


def _is_empty(message: Message) -> bool:
    return message.get("content") is None


def _has_parts(message: Message) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and bool(parts) and all(map(is_text_part, parts))


def _joined(message: Message) -> Message:
    return message | {"content": text_of(message)} if _has_parts(message) else message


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
