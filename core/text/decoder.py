"""From a reply's tokens to its text and its message."""

from collections.abc import Mapping, Sequence

from core.syntax import Tool, ToolSyntax
from core.syntax.message import Message
from core.syntax.parser import THINK_TAGS, MessageParser, Thought
from core.text.stop_strings import ReplyText
from core.text.token_table import TokenTable


class ReplyDecoder:
    def __init__(
        self,
        table: TokenTable,
        prompt: Sequence[int],
        stops: Sequence[str],
        thought: Thought,
        syntax: ToolSyntax | None,
        tools: Mapping[str, Tool],
    ) -> None:
        self._parser = MessageParser(thought, syntax, tools)
        self._text = ReplyText(table.detokenizer(prompt), stops)
        # The text leaves special tokens out, so tags that are such tokens take a second decoding.
        tags = THINK_TAGS * (thought is not Thought.NONE) + (syntax.tags if syntax else ())
        self._tagged = None
        if any(name in tags for name in table.special_tokens.values()):
            self._tagged = ReplyText(table.detokenizer(prompt, shown=tags), stops)

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def add(self, ids: Sequence[int], finish_reason: str | None) -> tuple[str, Message]:
        """Add tokens, and return the text and the part of the message that have become final."""
        last = finish_reason is not None
        text = self._text.add(ids, last)
        tagged = self._tagged.add(ids, last) if self._tagged else text
        return text, self._parser.add(tagged, finish_reason)
