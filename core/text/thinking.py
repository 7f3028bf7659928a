"""Where a model's thinking begins and ends, read from token ids."""

import itertools
import re
from collections.abc import Mapping, Sequence

from core.syntax import parser
from core.syntax.parser import THINK_TAGS, Thought
from core.text.tokenizer import Tokenizer

OPEN, CLOSE = (tag.encode() for tag in THINK_TAGS)
GAP = 4
"""The most whitespace characters after a tag within its token, and again before the answer."""

_BLANK = re.compile(rb"[ \t\r\n]{0,%d}" % GAP)
_OPENS_TURN = re.compile(rf"( ?\w+\n)?\s*{parser.OPEN}")
"""A turn that thinks has nothing before the tag but, in some templates, a line with its role."""

_EDGE_TOKENS = 48
"""A long turn is mostly judged by this many tokens at each of its ends."""


def thought_after(prompt: Sequence[int], tokenizer: Tokenizer) -> Thought:
    """Judge by the last turn, which follows the last token that could mark one."""
    markers = tokenizer.markers
    turn = list(itertools.takewhile(lambda i: i not in markers, reversed(prompt)))[::-1]
    end = _text(turn[-_EDGE_TOKENS:], tokenizer).rstrip()
    if end.endswith(parser.OPEN) or (
        opens_with_thought(turn, 0, tokenizer) and parser.CLOSE not in _text(turn, tokenizer)
    ):
        return Thought.BEGUN
    may_think = parser.OPEN in tokenizer.chat_template and not end.endswith(parser.CLOSE)
    return Thought.OPTIONAL if may_think else Thought.NONE


def opens_with_thought(ids: Sequence[int], start: int, tokenizer: Tokenizer) -> bool:
    """Whether the turn that follows a marker, from `start` on, begins by thinking."""
    return bool(_OPENS_TURN.match(_text(ids[start : start + _EDGE_TOKENS], tokenizer)))


def _text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    return tokenizer.detokenizer([], shown=THINK_TAGS).add(ids, last=True)


class Thinking:
    """The tags as bytes, so that it makes no difference how a vocabulary splits them."""

    def __init__(self, spellings: Mapping[int, bytes], special: Mapping[int, str]) -> None:
        tags = {i: name.encode() for i, name in special.items() if name in THINK_TAGS}
        self._texts = {**spellings, **tags}
        closers = {i: text for i, text in self._texts.items() if CLOSE[-1:] in text}
        self.overruns = {
            begun: [i for i, text in closers.items() if _overruns(begun + text)]
            for begun in (CLOSE[:length] for length in range(len(CLOSE)))
        }
        """For each start of the closing tag, the tokens that would end it and begin the answer."""

    def text(self, token: int) -> bytes:
        return self._texts.get(token, b"")

    def closing(self, begun: bytes, token: int) -> bytes | None:
        """Return as much of the closing tag as the text now ends with, or None once it is whole."""
        text = begun + self.text(token)
        return None if CLOSE in text else max(filter(text.endswith, self.overruns), key=len)


def _overruns(text: bytes) -> bool:
    return not _BLANK.fullmatch(text.partition(CLOSE)[2])
