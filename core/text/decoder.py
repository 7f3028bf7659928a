"""From a reply's tokens to its text and its message."""

from collections import deque
from collections.abc import Mapping, Sequence

from core.syntax import Tool, ToolSyntax
from core.syntax.markup import Thought
from core.syntax.message import Message
from core.syntax.parser import MessageParser
from core.text.stop_strings import ReplyText
from core.text.token_table import TokenTable


class ReplyDecoder:
    """The text leaves special tokens out, so those that are tags are put back for the parser.

    That happens after the search for stop strings, which therefore never match a tag.
    """

    def __init__(
        self,
        table: TokenTable,
        prompt: Sequence[int],
        stops: Sequence[str],
        thought: Thought,
        syntax: ToolSyntax | None,
        tools: Mapping[str, Tool],
    ) -> None:
        self._parser = MessageParser(thought, syntax, tools, table.markup, table.special_ids)
        self._text = ReplyText(table.detokenizer(prompt), stops)
        self._tags = {table.special_ids[tag]: tag for tag in self._parser.special_tags}
        self._parsed = 0
        self._waiting: deque[tuple[int, str]] = deque()
        """Each tag that the parser has yet to get, with the length of the text before it."""

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def add(self, ids: Sequence[int], finish_reason: str | None) -> tuple[str, Message]:
        """Add tokens, and return the text and the part of the message that have become final."""
        text, start = "", 0
        for index, token in enumerate(ids):
            if token in self._tags:
                text += self._text.add(ids[start:index], last=False)
                self._waiting.append((self._text.decoded_length(), self._tags[token]))
                start = index + 1
        text += self._text.add(ids[start:], last=finish_reason is not None)
        tagged, tokens_at = self._with_tags(text)
        return text, self._parser.add(tagged, finish_reason, tokens_at)

    def _with_tags(self, text: str) -> tuple[str, list[int]]:
        """Return the text with the tags that it has reached, and their places in it."""
        tagged, places, start = "", [], 0
        while self._waiting and (end := self._waiting[0][0] - self._parsed) <= len(text):
            tagged += text[start:end]
            places.append(len(tagged))
            tagged += self._waiting.popleft()[1]
            start = end
        self._parsed += len(text)
        return tagged + text[start:], places
