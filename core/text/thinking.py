"""Where a model's thinking begins and ends, read from token ids."""

import itertools
import re
from collections.abc import Mapping, Sequence

from core.syntax.markup import Markup, Thought
from core.text.tokenizer import Tokenizer

GAP = 4
"""The most whitespace characters after a tag within its token, and again before the answer."""

_BLANK = re.compile(rb"[ \t\r\n]{0,%d}" % GAP)
_ROLE = re.compile(r"( ?\w+\n|assistant)?\s*")
"""A turn that thinks has nothing before the tag but, in some templates, its role."""

_EDGE_TOKENS = 48
"""A long turn is mostly judged by this many tokens at each of its ends."""


def thought_after(prompt: Sequence[int], tokenizer: Tokenizer) -> Thought:
    """Judge by the last turn, which follows the last token that could mark one."""
    markers, markup = tokenizer.markers, tokenizer.markup
    turn = list(itertools.takewhile(lambda i: i not in markers, reversed(prompt)))[::-1]
    end = _text(turn[-_EDGE_TOKENS:], tokenizer).rstrip()
    if end.endswith(markup.opener) or (
        start_of_turn(turn, 0, tokenizer).startswith(markup.opener)
        and markup.closer not in _text(turn, tokenizer)
    ):
        return Thought.BEGUN
    if markup.next_turn:  # Only a turn that has no header yet can become the thinking.
        may_think = _text(prompt[-_EDGE_TOKENS:], tokenizer).endswith("".join(markup.next_turn))
    else:
        may_think = markup.opening[0] in tokenizer.chat_template and not end.endswith(markup.closer)
    return Thought.OPTIONAL if may_think else Thought.NONE


def start_of_turn(ids: Sequence[int], start: int, tokenizer: Tokenizer) -> str:
    """The first words of the turn that follows a marker, from `start` on, without its role."""
    return _ROLE.sub("", _text(ids[start : start + _EDGE_TOKENS], tokenizer), count=1)


def _text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return tokenizer.detokenizer([], shown=tokenizer.markup.tags).add(ids, last=True)


class Thinking:
    """The tags as bytes, so that it makes no difference how a vocabulary splits them."""

    def __init__(
        self, markup: Markup, spellings: Mapping[int, bytes], special: Mapping[str, int]
    ) -> None:
        self.opener, self._closer = markup.opener.encode(), markup.closer.encode()
        tags = {special[tag]: tag.encode() for tag in markup.tags if tag in special}
        self._texts = {**spellings, **tags}
        self._only_closer = special.get(markup.closer) if markup.is_exact else None
        self.overruns: dict[bytes, list[int]] = {b"": []}
        """For each start of the closing tag, the tokens that would end it and begin the answer."""

        if self._only_closer is None:
            closers = {i: text for i, text in self._texts.items() if self._closer[-1:] in text}
            for begun in (self._closer[:length] for length in range(len(self._closer))):
                self.overruns[begun] = [i for i, t in closers.items() if self._overruns(begun + t)]

    def text(self, token: int) -> bytes:
        return self._texts.get(token, b"")

    def closing(self, begun: bytes, token: int) -> bytes | None:
        """Return as much of the closing tag as the text now ends with, or None once it is whole."""
        if self._only_closer is not None:
            return None if token == self._only_closer else b""
        text = begun + self.text(token)
        return None if self._closer in text else max(filter(text.endswith, self.overruns), key=len)

    def _overruns(self, text: bytes) -> bool:
        return not _BLANK.fullmatch(text.partition(self._closer)[2])
