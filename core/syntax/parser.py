"""From a reply's text to its message, piece by piece."""

import enum
from collections.abc import Mapping

from core.errors import ArchfitError, summarize
from core.syntax.base import ToolSyntax
from core.syntax.message import Message
from core.syntax.reply import Reading, Reply
from core.syntax.tools import Tool

THINK_TAGS = OPEN, CLOSE = "<think>", "</think>"


class Thought(enum.Enum):
    """What a prompt leaves to come before the answer."""

    NONE = enum.auto()
    OPTIONAL = enum.auto()
    BEGUN = enum.auto()


class MessageParser:
    def __init__(
        self, thought: Thought, syntax: ToolSyntax | None, tools: Mapping[str, Tool]
    ) -> None:
        """Without a syntax, no call is looked for."""
        self._reply, self._syntax = Reply(tools), syntax
        self._openers = syntax.openers if syntax else ()
        self._is_cut_off = False
        self._reading = self._read(thought)

    def add(self, text: str, finish_reason: str | None) -> Message:
        """Add text, and return the part of the message that has become certain."""
        self._is_cut_off = finish_reason != "stop"
        self._reply.extend(text, last=finish_reason is not None)
        next(self._reading, None)
        return self._reply.collect()

    def _read(self, thought: Thought) -> Reading[None]:
        reply = self._reply
        if thought is Thought.BEGUN or (
            thought is Thought.OPTIONAL and (yield from reply.take(OPEN))
        ):
            yield from self._read_thinking()
        while opener := (yield from reply.until(*self._openers, write=reply.say)):
            yield from self._read_call(opener)

    def _read_thinking(self) -> Reading[None]:
        """Some models call a tool without closing their thinking, and others draft a call in it.

        Only the rest of the reply tells which, so from a call's tag on the text is held back.
        """
        reply = self._reply
        tags = set(self._openers) & set(self._syntax.tags) if self._syntax else ()
        yield from reply.skip_blank()
        marker = yield from reply.until(CLOSE, *tags, write=reply.think)
        if marker and marker != CLOSE:
            start, rest = reply.position - len(marker), [marker]
            if (yield from reply.until(CLOSE, write=rest.append)) or self._is_cut_off:
                reply.think("".join(rest))
            else:
                reply.position = start
        yield from reply.skip_blank()

    def _read_call(self, opener: str) -> Reading[None]:
        assert self._syntax is not None
        reply = self._reply
        after, calls = reply.position, reply.calls_begun
        reply.position -= len(opener)
        try:
            yield from self._syntax.read_call(reply)
        except Exception as error:
            raise ArchfitError(
                f"the tool syntax {self._syntax.name} failed with {summarize(error)}"
            ) from error
        reply.position = max(reply.position, after)
        if reply.calls_begun == calls:
            reply.position = after
            reply.say(opener)
