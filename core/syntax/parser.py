"""From a reply's text to its message, piece by piece."""

from collections.abc import Collection, Iterable, Mapping

from core.errors import ArchfitError, summarize
from core.syntax.base import ToolSyntax
from core.syntax.harmony import read_messages
from core.syntax.markup import HARMONY_CHANNELS, THINK_TAGS, Markup, Thought
from core.syntax.message import Message
from core.syntax.reply import Reading, Reply
from core.syntax.tools import Tool


class MessageParser:
    def __init__(
        self,
        thought: Thought,
        syntax: ToolSyntax | None,
        tools: Mapping[str, Tool],
        markup: Markup = THINK_TAGS,
        special: Collection[str] = (),
    ) -> None:
        """Without a syntax, no call is looked for. `special` names the special tokens."""
        call_tags = syntax.tags if syntax else ()
        self.special_tags = tuple(tag for tag in markup.tags + call_tags if tag in special)
        """The special tokens that belong in the text which `add` gets."""

        exact = {tag for tag in self.special_tags if markup.is_exact or tag in call_tags}
        self._reply = Reply(tools, self.special_tags, exact)
        self._syntax, self._markup = syntax, markup
        self._openers = syntax.openers if syntax else ()
        self._is_cut_off = False
        if markup is HARMONY_CHANNELS:
            self._reading = read_messages(self._reply, thought, self._read_answer)
        else:
            self._reading = self._read(thought)

    def add(self, text: str, finish_reason: str | None, tokens_at: Iterable[int] = ()) -> Message:
        """Add text, and return the part of the message that has become certain.

        `tokens_at` has the places in the text at which a special token begins.
        """
        self._is_cut_off = finish_reason != "stop"
        self._reply.extend(text, finish_reason is not None, tokens_at)
        next(self._reading, None)
        return self._reply.collect()

    def _read(self, thought: Thought) -> Reading[None]:
        reply, (tag, *label) = self._reply, self._markup.opening
        if thought is Thought.BEGUN:
            yield from self._read_thinking()
        elif thought is Thought.OPTIONAL and (yield from reply.take(tag)):
            yield from self._read_thinking(*label)
        while (yield from self._read_answer(*[tag] * self._markup.is_exact)):
            yield from self._read_thinking(*label)

    def _read_thinking(self, *label: str) -> Reading[None]:
        """Some models call a tool without closing their thinking, and others draft a call in it.

        Only the rest of the reply tells which, so from a call's tag on the text is held back.
        """
        reply, closer = self._reply, self._markup.closer
        tags = set(self._openers) & set(self._syntax.tags) if self._syntax else ()
        if not (yield from reply.take(*label)):
            yield from reply.take_if_last(*label)
        yield from reply.skip_blank()
        marker = yield from reply.prose_until(closer, *tags, write=reply.think)
        if marker and marker != closer:
            start = reply.position = reply.position - len(marker)
            rest: list[str] = []
            if (yield from reply.prose_until(closer, write=rest.append)) or self._is_cut_off:
                reply.think("".join(rest))
            else:
                reply.position = start
        reply.end_reasoning()
        yield from reply.skip_blank()

    def _read_answer(self, *ends: str) -> Reading[str | None]:
        """Read content and calls. Return the one of `ends` that follows them, if any does."""
        reply = self._reply
        while marker := (yield from reply.prose_until(*ends, *self._openers, write=reply.say)):
            if marker in ends:
                break
            yield from self._read_call(marker)
        return marker

    def _read_call(self, opener: str) -> Reading[None]:
        assert self._syntax is not None
        reply = self._reply
        after, calls = reply.position, reply.calls_begun
        reply.position, reply.has_run_out = after - len(opener), False
        try:
            yield from self._syntax.read_call(reply)
        except Exception as error:
            raise ArchfitError(
                f"the tool syntax {self._syntax.name} failed with {summarize(error)}"
            ) from error
        reply.position = max(reply.position, after)
        if reply.calls_begun == calls:
            reply.position = after
            if not reply.follows_token(opener):
                reply.say(opener)
            elif reply.has_run_out and self._is_cut_off:  # A call was cut off before its arguments.
                yield from reply.until(write=lambda _: None)
